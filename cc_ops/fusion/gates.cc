#include "fusion/gates.h"

#include <algorithm>

#include "absl/strings/match.h"
#include "ops/op_support.h"

namespace gradwire {
namespace fusion {
namespace {

// Whether it may wait for something that is not one of its inputs.
bool MayBlock(const tf::Node& node) {
  const auto is_in_name = [&](const char* part) {
    return absl::StrContains(node.type_string(), part);
  };
  const auto waiting = {"Horovod", "GradwireAll", "PyFunc", "ControlTrigger"};
  const auto prompt = {"_Arg",     "Apply", "Assert",      "Assign", "Random",
                       "Resource", "Stack", "TensorArray", "Var"};
  if (std::any_of(waiting.begin(), waiting.end(), is_in_name)) return true;
  return node.op_def().is_stateful() && std::none_of(prompt.begin(), prompt.end(), is_in_name);
}

std::string PredicateOf(const tf::Node& switching) {
  const tf::Edge* edge = nullptr;
  switching.input_edge(1, &edge).IgnoreError();
  while (edge->src()->IsIdentity()) edge->src()->input_edge(0, &edge).IgnoreError();
  return edge->src()->name() + ":" + std::to_string(edge->src_output());
}

}  // namespace

Gates::Gates(const tf::Graph& graph, const std::vector<tf::Node*>& order)
    : before_(static_cast<size_t>(graph.num_node_ids())), after_(before_) {
  Named({});
  for (const tf::Node* node : order) {
    const auto id = static_cast<size_t>(node->id());
    if (node->IsMerge()) {
      after_[id] = AfterMerge(*node);
    } else if (node->IsEnter()) {
      after_[id] = Named({GateNamed("^" + AttributeOf<std::string>(node->attrs(), "frame_name"))});
    } else {
      for (const tf::Edge* edge : node->in_edges()) before_[id] = Union(before_[id], Along(*edge));
      after_[id] = before_[id];
      if (node->type_string() == "ControlTrigger") before_[id] = after_[id] = 0;
      if (MayBlock(*node)) after_[id] = Union(after_[id], Named({GateNamed(node->name())}));
    }
  }
}

Gates::Set Gates::Along(const tf::Edge& edge) {
  const tf::Node& source = *edge.src();
  const Set set = after_[static_cast<size_t>(source.id())];
  if (!source.IsSwitch() || edge.IsControlEdge()) return set;
  const auto branch = static_cast<size_t>(edge.src_output());
  const bool has_two = source.type_string() != "_SwitchN";
  const std::string name =
      has_two ? PredicateOf(source) : source.name() + "#" + std::to_string(branch);
  return Union(set, Named({GateNamed(name) + (has_two ? branch : 0)}));
}

Gates::Set Gates::AfterMerge(const tf::Node& merge) {
  std::vector<Set> ways;
  Set awaited = 0;
  for (const tf::Edge* edge : merge.in_edges()) {
    if (edge->IsControlEdge() && !edge->src()->IsSource())
      awaited = Named({GateNamed(merge.name())});
    if (!edge->IsControlEdge() && !edge->src()->IsNextIteration()) ways.push_back(Along(*edge));
  }
  if (ways.size() == 1) return Union(ways[0], awaited);
  Members shared = *members_[ways[0]], differing;
  const Members& second = *members_[ways[1]];
  std::set_symmetric_difference(shared.begin(), shared.end(), second.begin(), second.end(),
                                std::back_inserter(differing));
  for (Set way : ways) {
    const Members& members = *members_[way];
    const auto lacks = [&](size_t gate) {
      return !std::binary_search(members.begin(), members.end(), gate);
    };
    shared.erase(std::remove_if(shared.begin(), shared.end(), lacks), shared.end());
  }
  const bool is_sure =
      ways.size() == 2 && differing.size() == 2 && (differing[0] ^ differing[1]) == 1;
  return Union(Named(shared), is_sure ? awaited : Named({GateNamed(merge.name())}));
}

size_t Gates::GateNamed(const std::string& name) {
  return gates_.emplace(name, 2 * gates_.size()).first->second;
}

Gates::Set Gates::Named(const Members& members) {
  const auto entry = sets_.emplace(members, members_.size());
  if (entry.second) members_.push_back(&entry.first->first);
  return entry.first->second;
}

Gates::Set Gates::Union(Set one, Set other) {
  if (one == other || other == 0) return one;
  if (one == 0) return other;
  const auto entry = unions_.emplace(std::make_pair(one, other), 0);
  if (entry.second) {
    Members both;
    std::set_union(members_[one]->begin(), members_[one]->end(), members_[other]->begin(),
                   members_[other]->end(), std::back_inserter(both));
    entry.first->second = Named(both);
  }
  return entry.first->second;
}

}  // namespace fusion
}  // namespace gradwire
