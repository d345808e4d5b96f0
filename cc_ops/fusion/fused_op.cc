// The op that stands for a cluster of nodes. It makes a program for each set of shapes that it
// meets.
#include <malloc.h>

#include <atomic>
#include <map>

#include "fusion/rules.h"
#include "tensorflow/core/framework/graph.pb.h"

namespace gradwire {
namespace fusion {
namespace {

// `body` is a GraphDef with the nodes in order. There and in `results`, the tensor "0:i" is this
// op's input i, and "n:i" is output i of the nth node.
REGISTER_OP("_GradwireFused")
    .Input("inputs: Tin")
    .Output("outputs: Tout")
    .Attr("Tin: list(type) >= 0")
    .Attr("Tout: list(type) >= 0")
    .Attr("body: string")
    .Attr("results: list(string)")
    .SetShapeFn(tf::shape_inference::UnknownShape);

using Tensors = tf::gtl::InlinedVector<tf::Tensor, 4>;

struct Source {
  explicit Source(const std::string& name)
      : node(std::stoul(name)), output(std::stoul(name.substr(name.find(':') + 1))) {}

  size_t node, output;
};

Dims DimsOf(const tf::Tensor& tensor) {
  const auto dims = tensor.shape().dim_sizes();
  return {dims.begin(), dims.end()};
}

// One node of the body.
class Member {
 public:
  explicit Member(const tf::NodeDef& def)
      : node(def), sources(def.input().begin(), def.input().end()) {}

  // Throws the stock kernel's error, with this node's name in it.
  Tensors RunStock(tf::OpKernelContext* outer, int graph_version, Tensors inputs) const {
    std::call_once(*made_, [&] {
      tf::Status status;
      kernel_ = tf::CreateOpKernel(tf::DEVICE_CPU, outer->device(), outer->get_allocator({}), node,
                                   graph_version, &status);
      Require(status);
    });
    tf::gtl::InlinedVector<tf::TensorValue, 4> values;
    for (tf::Tensor& input : inputs) values.emplace_back(&input);
    const std::vector<tf::AllocatorAttributes> attributes(kernel_->output_types().size());
    tf::OpKernelContext::Params params;
    params.device = outer->device(), params.op_kernel = kernel_.get();
    params.inputs = &values, params.output_attr_array = attributes.data();
    tf::OpKernelContext context(&params);
    kernel_->Compute(&context);
    if (!context.status().ok()) throw tf::AttachDef(context.status(), node);
    Tensors outputs;
    for (int at = 0; at < context.num_outputs(); ++at)
      outputs.push_back(*context.mutable_output(at));
    return outputs;
  }

  // Of a node that `ReadsShapes`.
  tf::Tensor ReadShape(const Dims& dims) const {
    const bool is_vector = node.op() == "Shape" || node.op() == "ShapeN";
    const auto rank = static_cast<Index>(dims.size());
    const Dims values = is_vector ? dims : Dims{node.op() == "Rank" ? rank : Product(dims)};
    const bool is_wide = AttributeOf<tf::DataType>(node, "out_type") == tf::DT_INT64;
    tf::Tensor tensor(is_wide ? tf::DT_INT64 : tf::DT_INT32,
                      ShapeOf(is_vector ? Dims{rank} : Dims{}));
    for (size_t at = 0; at < values.size(); ++at) {
      Expect(is_wide || values[at] <= tf::kint32max);
      if (is_wide) DataOf<Index>(tensor)[at] = values[at];
      if (!is_wide) DataOf<tf::int32>(tensor)[at] = static_cast<tf::int32>(values[at]);
    }
    return tensor;
  }

  const tf::NodeDef& node;
  const std::vector<Source> sources;

 private:
  std::unique_ptr<std::once_flag> made_ = std::make_unique<std::once_flag>();
  mutable std::unique_ptr<tf::OpKernel> kernel_;
};

// All that a program depends on: the inputs' shapes, and the values of those that are indices.
using Key = std::vector<Index>;

// One op's. A sequence model meets a length again only after hundreds of others, so an op keeps all
// of its programs until those of the whole process take too much memory.
class Programs {
 public:
  ~Programs() { Clear(); }

  std::shared_ptr<const Program> Find(const Key& key) const {
    const auto found = programs_.find(key);
    if (found == programs_.end()) return nullptr;
    // The first programs lie between the first step's tensors. glibc cannot align another tensor of
    // the same size in such a gap, so the gaps would double the memory unless they were given back.
    if (has_gaps_ && has_gaps_.exchange(false)) malloc_trim(0);
    return found->second;
  }

  void Add(const Key& key, std::shared_ptr<const Program> program, Index nodes, Index integers) {
    if (programs_.empty()) has_gaps_ = true;
    const bool is_full = programs_.size() >= kFewest && all_bytes_ > kMostBytes;
    // So many integers are data, which will not come again.
    if (is_full || integers > kMostIntegers) Clear();
    programs_.emplace(key, std::move(program));
    const Index bytes = nodes * kBytesPerNode + integers * Index{sizeof(Index)};
    bytes_ += bytes, all_bytes_ += bytes;
  }

 private:
  static constexpr size_t kFewest = 32;
  static constexpr Index kMostBytes = 128 << 20, kBytesPerNode = 256, kMostIntegers = 1 << 14;

  void Clear() {
    programs_.clear();
    all_bytes_ -= std::exchange(bytes_, 0);
  }

  static std::atomic<Index> all_bytes_;
  static std::atomic<bool> has_gaps_;
  std::map<Key, std::shared_ptr<const Program>> programs_;
  Index bytes_ = 0;
};

std::atomic<Index> Programs::all_bytes_{0};
std::atomic<bool> Programs::has_gaps_{false};

class FusedOp : public CatchingOp {
 public:
  explicit FusedOp(tf::OpKernelConstruction* context)
      : CatchingOp(context),
        graph_version_(context->graph_def_version()),
        is_keyed_(input_types().size()) {
    OP_REQUIRES(context, body_.ParseFromString(AttributeOf<std::string>(def(), "body")),
                tf::errors::InvalidArgument("The body is no graph."));
    for (const tf::NodeDef& node : body_.node()) {
      members_.emplace_back(node);
      for (const Source& source : members_.back().sources) {
        if (source.node > 0 || ReadsShapes(node.op())) continue;
        is_keyed_[source.output] = IsIndex(input_types()[source.output]);
      }
    }
    for (const std::string& name : AttributeOf<Names>(def(), "results"))
      results_.emplace_back(name);
  }

 protected:
  void Run(tf::OpKernelContext* context) override {
    try {
      const std::shared_ptr<const Program> program = ProgramFor(context);
      if (program) return program->Run(context);
      RunStock(context);
    } catch (const tf::Status& status) {
      context->SetStatus(status);
    }
  }

 private:
  Key KeyOf(tf::OpKernelContext* context) const {
    Key key;
    key.reserve(static_cast<size_t>(5 * context->num_inputs()));
    for (int at = 0; at < context->num_inputs(); ++at) {
      const tf::Tensor& input = context->input(at);
      key.push_back(input.dims());
      for (const auto& side : input.shape()) key.push_back(side.size);
      for (Index i = 0; is_keyed_[static_cast<size_t>(at)] && i < input.NumElements(); ++i) {
        key.push_back(input.dtype() == tf::DT_INT64 ? DataOf<Index>(input)[i]
                                                    : DataOf<tf::int32>(input)[i]);
      }
    }
    return key;
  }

  // Null if the shapes do not fit.
  std::shared_ptr<const Program> ProgramFor(tf::OpKernelContext* context) {
    const Key key = KeyOf(context);
    const std::lock_guard<std::mutex> lock(mutex_);
    if (auto kept = programs_.Find(key)) return kept;
    auto program = std::make_shared<Program>();
    try {
      const Index integers = Compile(context, *program) + static_cast<Index>(key.size());
      programs_.Add(key, program, body_.node_size(), integers);
    } catch (const Misfit&) {
      return nullptr;
    }
    return program;
  }

  // Returns the number of elements in the results that were known, and which the program holds.
  Index Compile(tf::OpKernelContext* context, Program& program) const {
    Arrays arrays(program);
    const auto term_of = [&](const tf::Tensor& tensor, Value value, bool is_known) {
      Term term({DimsOf(tensor), tensor.dtype() == tf::DT_BOOL ? arrays.FromBool(value) : value});
      if (is_known) term.is_known = true, term.known = tensor;
      return term;
    };
    const auto known = [&](const tf::Tensor& tensor) {
      const bool is_index = IsIndex(tensor.dtype());
      return term_of(tensor, is_index ? 0 : program.Constant(tensor), is_index);
    };
    std::vector<Terms> terms(1);
    terms.reserve(members_.size() + 1);
    for (int at = 0; at < context->num_inputs(); ++at) {
      const tf::Tensor& input = context->input(at);
      terms[0].push_back(term_of(input, program.Input(at, input), is_keyed_[terms[0].size()]));
    }
    for (const Member& member : members_) {
      Use use{member.node, {}, arrays};
      Tensors integers;
      for (const Source& source : member.sources) {
        use.inputs.push_back(&terms[source.node][source.output]);
        if (use.inputs.back()->is_known) integers.push_back(use.inputs.back()->known);
      }
      Terms outputs;
      if (ReadsShapes(member.node.op())) {
        for (const Term* input : use.inputs)
          outputs.push_back(known(member.ReadShape(input->dims)));
      } else if (integers.size() == use.inputs.size()) {
        for (const auto& each : member.RunStock(context, graph_version_, integers)) {
          outputs.push_back(known(each));
        }
      } else {
        outputs = Lower(use);
      }
      terms.push_back(std::move(outputs));
    }
    std::vector<Program::Output> outputs;
    Index integers = 0;
    for (const Source& source : results_) {
      const Term& term = terms[source.node][source.output];
      const bool is_bool = output_types()[outputs.size()] == tf::DT_BOOL;
      const Value value = term.is_known ? program.Constant(term.known)
                          : is_bool     ? arrays.ToBool(term)
                                        : arrays.Dense(term);
      outputs.push_back({value, ShapeOf(term.dims)});
      integers += term.is_known ? term.known.NumElements() : 0;
    }
    program.Finish(std::move(outputs));
    return integers;
  }

  void RunStock(tf::OpKernelContext* context) const {
    std::vector<Tensors> tensors(1);
    for (int at = 0; at < context->num_inputs(); ++at) tensors[0].push_back(context->input(at));
    for (const Member& member : members_) {
      Tensors inputs;
      for (const Source& at : member.sources) inputs.push_back(tensors[at.node][at.output]);
      tensors.push_back(member.RunStock(context, graph_version_, inputs));
    }
    int index = 0;
    for (const Source& at : results_) context->set_output(index++, tensors[at.node][at.output]);
  }

  const int graph_version_;
  tf::GraphDef body_;
  std::vector<Member> members_;
  std::vector<Source> results_;
  std::vector<bool> is_keyed_;
  std::mutex mutex_;
  Programs programs_;
};

REGISTER_KERNEL_BUILDER(Name("_GradwireFused").Device(tf::DEVICE_CPU), FusedOp);

}  // namespace
}  // namespace fusion
}  // namespace gradwire
