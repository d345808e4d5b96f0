// A node's gates are the events without which it cannot run: a branch being taken, a turn of a
// loop, a queue or a peer delivering. Nodes may be fused only if they have the same gates.
// Otherwise a branch that is not taken would stop the others too, or they could wait for each other
// for ever.
#pragma once

#include <map>
#include <vector>

#include "tensorflow/core/graph/graph.h"

namespace gradwire {
namespace fusion {

class Gates {
 public:
  // Equal sets have equal numbers.
  using Set = size_t;

  // The nodes are in an order in which only a loop's back edges point back.
  Gates(const tensorflow::Graph& graph, const std::vector<tensorflow::Node*>& order);

  Set Of(const tensorflow::Node& node) const { return before_[static_cast<size_t>(node.id())]; }
  bool Includes(Set set, Set part) { return Union(set, part) == set; }

 private:
  // A branch's gate is 2n for false and 2n + 1 for true. Any other is an even number too.
  using Members = std::vector<size_t>;

  Set Along(const tensorflow::Edge& edge);
  Set AfterMerge(const tensorflow::Node& merge);
  size_t GateNamed(const std::string& name);
  Set Named(const Members& members);
  Set Union(Set one, Set other);

  std::vector<Set> before_, after_;
  std::map<std::string, size_t> gates_;
  std::map<Members, Set> sets_;
  std::vector<const Members*> members_;
  std::map<std::pair<Set, Set>, Set> unions_;
};

}  // namespace fusion
}  // namespace gradwire
