// The pass that replaces clusters of cheap nodes by one op each. It needs no shapes.
#include <algorithm>
#include <map>
#include <set>
#include <tuple>

#include "absl/strings/match.h"
#include "fusion/gates.h"
#include "fusion/groups.h"
#include "fusion/rules.h"
#include "tensorflow/core/common_runtime/optimization_registry.h"
#include "tensorflow/core/framework/graph.pb.h"
#include "tensorflow/core/graph/algorithm.h"
#include "tensorflow/core/graph/node_builder.h"
#include "tensorflow/core/public/session_options.h"

namespace gradwire {
namespace fusion {
namespace {

using Nodes = std::vector<tf::Node*>;

// A cluster has a copy of each such constant that it uses.
bool IsSmallConstant(const tf::Node& node) {
  if (!node.IsConstant()) return false;
  const tf::DataType type = node.output_type(0);
  const tf::TensorShape shape(node.attrs().Find("value")->tensor().tensor_shape());
  return (IsIndex(type) || type == tf::DT_FLOAT) && shape.num_elements() <= 64;
}

bool IsFreeConstant(const tf::Node& node) {
  const auto is_start = [](const tf::Edge* edge) { return edge->src()->IsSource(); };
  return IsSmallConstant(node) &&
         std::all_of(node.in_edges().begin(), node.in_edges().end(), is_start);
}

bool CarriesReference(const tf::Edge* edge) {
  return !edge->IsControlEdge() && tf::IsRefType(edge->src()->output_type(edge->src_output()));
}

// Its result is then the variable's own memory, and no copy.
bool ReadsVariable(const tf::Node& node) {
  return node.IsIdentity() &&
         std::any_of(node.in_edges().begin(), node.in_edges().end(), CarriesReference);
}

// The ops with which graphs, and above all their gradients, work out shapes.
bool CalculatesIndices(const tf::Node& node) {
  static const auto* ops =
      new std::set<std::string>{"Add",           "AddV2",        "BroadcastGradientArgs",
                                "Cast",          "ConcatOffset", "ConcatV2",
                                "DynamicStitch", "ExpandDims",   "Fill",
                                "FloorDiv",      "FloorMod",     "GatherV2",
                                "Identity",      "ListDiff",     "Maximum",
                                "Minimum",       "Mul",          "Pack",
                                "Prod",          "Range",        "Reshape",
                                "Slice",         "StridedSlice", "Sub",
                                "Unpack"};
  return ops->count(node.type_string()) &&
         (IsIndex(node.output_type(0)) || node.output_type(0) == tf::DT_FLOAT);
}

bool IsAssigned(const tf::Node& node) {
  const auto users = node.out_nodes();
  return std::any_of(users.begin(), users.end(), [](const tf::Node* user) {
    return absl::StartsWith(user->type_string(), "Assign");
  });
}

// An op holds all of its results at once, so it works out the new values of only a few variables.
// Each node goes to the first piece that needs it.
std::map<int, Nodes> Pieces(const Nodes& cluster) {
  constexpr int kMostVariables = 8;
  std::map<const tf::Node*, int> places;
  int variables = 0;
  for (auto node = cluster.rbegin(); node != cluster.rend(); ++node) {
    int place = 1;
    for (const tf::Node* user : (*node)->out_nodes()) {
      if (places.count(user)) place = std::min(place, places[user]);
    }
    if (place == 1) place = IsAssigned(**node) ? -(variables++ / kMostVariables) : 0;
    places[*node] = place;
  }
  std::map<int, Nodes> pieces;
  for (tf::Node* node : cluster) pieces[places[node]].push_back(node);
  return pieces;
}

class Clustering {
 public:
  Clustering(const tf::Graph& graph, const Nodes& order)
      : order_(order), gates_(graph, order), facts_(static_cast<size_t>(graph.num_node_ids())) {}

  std::vector<Nodes> Find() {
    for (const tf::Node* node : order_) Raise(*node);
    for (auto node = order_.rbegin(); node != order_.rend(); ++node) Sink(**node);
    Groups groups(facts_.size());
    for (const tf::Node* node : order_) UniteUsers(*node, groups);
    std::vector<Nodes> clusters(facts_.size());
    for (tf::Node* node : order_) {
      if (At(*node).is_fusable)
        clusters[groups.Find(static_cast<size_t>(node->id()))].push_back(node);
    }
    const auto is_idle = [](const Nodes& nodes) {
      return nodes.size() < 3 && std::none_of(
                                     nodes.begin(), nodes.end(),
                                     [](const tf::Node* node) {
                                       return HasRule(*node) && !IsView(node->type_string());
                                     });
    };
    std::vector<Nodes> pieces;
    for (const Nodes& cluster : clusters) {
      for (auto& piece : Pieces(cluster)) {
        if (!is_idle(piece.second)) pieces.push_back(std::move(piece.second));
      }
    }
    return pieces;
  }

 private:
  // Along each edge that does not stay within a cluster, the level rises. So there is no cycle.
  struct Facts {
    bool is_fusable, follows_shapes;
    int level, device;
    Gates::Set gates;

    auto kind() const { return std::make_tuple(is_fusable, device, gates); }
    bool CanJoin(const Facts& other) const { return is_fusable && kind() == other.kind(); }
  };

  Facts& At(const tf::Node& node) { return facts_[static_cast<size_t>(node.id())]; }

  // Whether its results are the same for the same shapes.
  bool FollowsShapes(const tf::Node& node) {
    if (IsSmallConstant(node)) return true;
    if (ReadsShapes(node.type_string())) return tf::DataTypeCanUseMemcpy(node.input_type(0));
    return CalculatesIndices(node) &&
           std::all_of(node.in_edges().begin(), node.in_edges().end(), [&](const tf::Edge* edge) {
             return edge->IsControlEdge() || (At(*edge->src()).follows_shapes &&
                                              IsIndex(node.input_type(edge->dst_input())));
           });
  }

  // A slice at a place such as a loop's counter would need a new program each time.
  bool Wanders(const tf::Node& node) {
    const tf::Node* start = nullptr;
    return node.type_string() == "Slice" && node.input_node(1, &start).ok() &&
           start->type_string() == "Pack" && !At(*start).follows_shapes;
  }

  // To the lowest level that its inputs allow.
  void Raise(const tf::Node& node) {
    Facts& own = At(node);
    own.follows_shapes = FollowsShapes(node);
    const bool is_known =
        own.follows_shapes || node.type_string() == "NoOp" || (HasRule(node) && !Wanders(node));
    own.is_fusable = is_known && node.IsOp() && IsOnCpu(node) && !IsFreeConstant(node) &&
                     node.attrs().Find("_kernel") == nullptr;
    own.device = node.assigned_device_name_index(), own.gates = gates_.Of(node);
    for (const tf::Edge* edge : node.in_edges()) {
      if (edge->src()->IsNextIteration()) continue;
      const Facts& source = At(*edge->src());
      own.level = std::max(own.level, source.level + !own.CanJoin(source));
    }
  }

  // Into the cluster that first needs it. So what only the backward pass needs is not stored.
  void Sink(const tf::Node& node) {
    static const auto* shrinking =
        new std::set<std::string>{"BiasAddGrad", "L2Loss", "Max", "Mean", "Min", "NoOp", "Sum"};
    Facts& own = At(node);
    if (!own.is_fusable || ReadsShapes(node.type_string()) || shrinking->count(node.type_string()))
      return;
    // A variable that is read late may have been updated by then.
    for (const tf::Edge* edge : node.in_edges()) {
      if (!node.IsIdentity() && (CarriesReference(edge) || ReadsVariable(*edge->src()))) return;
    }
    const Facts* first = nullptr;
    for (const tf::Node* user : node.out_nodes()) {
      if (user->IsOp() && (!first || At(*user).level < first->level)) first = &At(*user);
    }
    if (!first || !first->is_fusable || first->device != own.device) return;
    for (const tf::Node* user : node.out_nodes()) {
      if (!user->IsOp()) continue;
      const Facts& facts = At(*user);
      if (facts.level == first->level && !facts.CanJoin(*first)) return;
      if (user->IsMerge() || user->IsEnter() || !gates_.Includes(facts.gates, first->gates)) return;
    }
    own.level = first->level, own.gates = first->gates;
  }

  // With it and with each other, where they are on one level.
  void UniteUsers(const tf::Node& node, Groups& groups) {
    if (!node.IsOp() || IsFreeConstant(node)) return;
    std::map<std::tuple<int, int, Gates::Set>, size_t> firsts;
    const auto unite = [&](const tf::Node& member) {
      const Facts& facts = At(member);
      const auto id = static_cast<size_t>(member.id());
      if (!facts.is_fusable) return;
      groups.Unite(
          firsts.emplace(std::make_tuple(facts.level, facts.device, facts.gates), id).first->second,
          id);
    };
    unite(node);
    for (const tf::Node* user : node.out_nodes()) unite(*user);
  }

  const Nodes& order_;
  Gates gates_;
  std::vector<Facts> facts_;
};

// Replaces one cluster. The op takes the name of its last node, by which profiles know it.
class Replacement {
 public:
  Replacement(tf::Graph& graph, const Nodes& members) : graph_(graph), members_(members) {}

  tf::Status Make() {
    for (tf::Node* member : members_) Embed(*member);
    const std::set<const tf::Node*> inside(members_.begin(), members_.end());
    Names results;
    tf::DataTypeVector types;
    std::vector<std::tuple<int, tf::Node*, int>> uses;
    for (tf::Node* member : members_) {
      for (const tf::Edge* edge : member->out_edges()) {
        if (inside.count(edge->dst())) continue;
        int output = tf::Graph::kControlSlot;
        if (!edge->IsControlEdge()) {
          const std::string name = NameOf(*edge);
          output =
              static_cast<int>(std::find(results.begin(), results.end(), name) - results.begin());
          if (output == static_cast<int>(results.size())) {
            results.push_back(name), types.push_back(member->output_type(edge->src_output()));
          }
        }
        uses.emplace_back(output, edge->dst(), edge->dst_input());
      }
    }
    tf::Node* fused = nullptr;
    TF_RETURN_IF_ERROR(tf::NodeBuilder(members_.back()->name(), "_GradwireFused")
                           .Input(inputs_)
                           .ControlInputs(awaited_)
                           .Attr("Tout", types)
                           .Attr("body", body_.SerializeAsString())
                           .Attr("results", results)
                           .AssignedDevice(members_.back()->assigned_device_name())
                           .Finalize(&graph_, &fused));
    for (tf::Node* member : members_) graph_.RemoveNode(member);
    for (const auto& use : uses)
      graph_.AddEdge(fused, std::get<0>(use), std::get<1>(use), std::get<2>(use));
    return tf::Status::OK();
  }

 private:
  void Embed(tf::Node& node) {
    Names inputs(static_cast<size_t>(node.num_inputs()));
    for (const tf::Edge* edge : node.in_edges()) {
      if (!edge->IsControlEdge()) {
        inputs[static_cast<size_t>(edge->dst_input())] = NameOf(*edge);
      } else if (edge->src()->IsOp() && !numbers_.count(edge->src())) {
        Await(*edge->src());
      }
    }
    if (node.type_string() != "NoOp") {
      tf::NodeDef& copy = *body_.add_node() = node.def();
      copy.clear_input();
      for (const std::string& input : inputs) copy.add_input(input);
    }
    numbers_[&node] = body_.node_size();
  }

  void Await(tf::Node& node) {
    if (!std::count(awaited_.begin(), awaited_.end(), &node)) awaited_.push_back(&node);
  }

  // Of the tensor that it carries, within the body.
  std::string NameOf(const tf::Edge& edge) {
    tf::Node& source = *edge.src();
    if (!numbers_.count(&source) && IsSmallConstant(source)) Embed(source);
    if (numbers_.count(&source)) {
      return std::to_string(numbers_[&source]) + ":" + std::to_string(edge.src_output());
    }
    const auto entry = places_.emplace(std::make_pair(&source, edge.src_output()), inputs_.size());
    if (entry.second) inputs_.emplace_back(&source, edge.src_output());
    return "0:" + std::to_string(entry.first->second);
  }

  tf::Graph& graph_;
  const Nodes& members_;
  tf::GraphDef body_;
  std::map<const tf::Node*, int> numbers_;
  std::vector<tf::NodeBuilder::NodeOut> inputs_;
  std::map<std::pair<const tf::Node*, int>, size_t> places_;
  Nodes awaited_;
};

// That of a function, such as a dataset's map, has arguments by other names than a session's feeds.
bool IsOfSession(const tf::Graph& graph) {
  return std::none_of(graph.nodes().begin(), graph.nodes().end(), [](const tf::Node* node) {
    return (node->IsArg() && !absl::StartsWith(node->name(), "_arg_")) ||
           (node->IsRetval() && !absl::StartsWith(node->name(), "_retval_"));
  });
}

// It edits the session's own copy of a graph, just before that is labelled.
class FuseClusters : public tf::GraphOptimizationPass {
 public:
  tf::Status Run(const tf::GraphOptimizationPassOptions& options) override {
    if (Chosen() == Choice::kStock || options.graph == nullptr || !HasAvx2())
      return tf::Status::OK();
    tf::Graph& graph = **options.graph;
    const auto& rewrites = options.session_options->config.graph_options().rewrite_options();
    if (rewrites.disable_meta_optimizer() || !IsOfSession(graph)) return tf::Status::OK();
    Nodes order;
    tf::FixupSourceAndSinkEdges(&graph);
    tf::GetReversePostOrder(graph, &order, tf::NodeComparatorID(),
                            [](const tf::Edge& edge) { return !edge.src()->IsNextIteration(); });
    Nodes constants;
    std::copy_if(order.begin(), order.end(), std::back_inserter(constants),
                 [](const tf::Node* node) { return IsFreeConstant(*node); });
    for (const Nodes& cluster : Clustering(graph, order).Find()) {
      TF_RETURN_IF_ERROR(Replacement(graph, cluster).Make());
    }
    for (tf::Node* constant : constants) {
      if (constant->out_edges().empty()) graph.RemoveNode(constant);
    }
    tf::FixupSourceAndSinkEdges(&graph);
    return tf::Status::OK();
  }
};

namespace optimization_registration = tf::optimization_registration;
REGISTER_OPTIMIZATION(tf::OptimizationPassRegistry::POST_REWRITE_FOR_EXEC, 99, FuseClusters);

}  // namespace
}  // namespace fusion
}  // namespace gradwire
