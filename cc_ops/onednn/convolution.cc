#include "onednn/convolution.h"

#include <cstdlib>
#include <cstring>
#include <string>
#include <unordered_map>
#include <vector>

#include "oneapi/dnnl/dnnl.hpp"
#include "oneapi/dnnl/dnnl_threadpool.hpp"

namespace gradwire {
namespace {

using Layout = dnnl::memory::desc;
using Tag = dnnl::memory::format_tag;
using Type = dnnl::memory::data_type;

// Never destroyed, since TensorFlow's threads may outlive the static objects.
const dnnl::engine& Engine() {
  static const auto* engine = new dnnl::engine(dnnl::engine::kind::cpu, 0);
  return *engine;
}

bool Has(dnnl_cpu_isa_t wanted) { return (dnnl_get_effective_cpu_isa() & wanted) == wanted; }

// Plain AVX-512 can imitate the instructions, which is slower than float32.
bool HasBfloat16() { return Has(dnnl_cpu_isa_avx512_core_bf16); }

// To the nearest, with ties to even, as the processors that have the type do.
void RoundToBfloat16(const float* values, size_t count, float* rounded) {
  for (size_t i = 0; i < count; ++i) {
    uint32_t bits;
    std::memcpy(&bits, values + i, sizeof bits);
    const bool is_nan = (bits & 0x7FFFFFFFu) > 0x7F800000u;
    bits = (is_nan ? bits | 0x400000u : bits + 0x7FFFu + (bits >> 16 & 1u)) & 0xFFFF0000u;
    std::memcpy(rounded + i, &bits, sizeof bits);
  }
}

dnnl::primitive_attr Attributes(Activation activation) {
  dnnl::primitive_attr attributes;
  attributes.set_scratchpad_mode(dnnl::scratchpad_mode::user);
  attributes.set_deterministic(true);
  dnnl::post_ops after;
  if (activation == Activation::kRelu) after.append_eltwise(dnnl::algorithm::eltwise_relu, 0, 0);
  if (activation == Activation::kRelu6) after.append_eltwise(dnnl::algorithm::eltwise_clip, 0, 6);
  if (activation == Activation::kElu) after.append_eltwise(dnnl::algorithm::eltwise_elu, 1, 0);
  attributes.set_post_ops(after);
  return attributes;
}

struct Layouts {
  Layout input, filter, output;
};

Layouts LayoutsOf(const Geometry& g, Tag images, Tag filter, Type operands, Unknown unknown) {
  const auto type = [&](Unknown tensor) { return tensor == unknown ? Type::f32 : operands; };
  return {
      {{g.batch, g.input_channels, g.rows.input, g.columns.input}, type(Unknown::kInput), images},
      {{g.output_channels, g.input_channels, g.rows.filter, g.columns.filter},
       type(Unknown::kFilter),
       filter},
      {{g.batch, g.output_channels, g.rows.output, g.columns.output},
       type(Unknown::kOutput),
       images}};
}

dnnl::primitive_desc Describe(const ConvolutionKind& kind, const Geometry& g, Type operands,
                              Tag images) {
  const dnnl::memory::dims strides{g.rows.stride, g.columns.stride};
  const dnnl::memory::dims gaps{g.rows.dilation - 1, g.columns.dilation - 1};
  const dnnl::memory::dims before{g.rows.before, g.columns.before};
  const dnnl::memory::dims after{g.rows.after, g.columns.after};
  const auto direct = dnnl::algorithm::convolution_direct;
  const auto attributes = Attributes(kind.activation);

  Layouts l = LayoutsOf(g, images, Tag::any, operands, Unknown::kOutput);
  const Layout bias = kind.has_bias ? Layout({g.output_channels}, Type::f32, Tag::a) : Layout();
  const dnnl::convolution_forward::primitive_desc forward(
      Engine(), dnnl::prop_kind::forward_training, direct, l.input, l.filter, bias, l.output,
      strides, gaps, before, after, attributes);
  if (kind.unknown == Unknown::kOutput) return forward;
  l = LayoutsOf(g, images, Tag::any, operands, kind.unknown);
  if (kind.unknown == Unknown::kInput) {
    return dnnl::convolution_backward_data::primitive_desc(Engine(), direct, l.input, l.filter,
                                                           l.output, strides, gaps, before, after,
                                                           forward, attributes);
  }
  return dnnl::convolution_backward_weights::primitive_desc(Engine(), direct, l.input, l.filter,
                                                            l.output, strides, gaps, before, after,
                                                            forward, attributes);
}

Tag ImageLayout(Unknown unknown) {
  const char* any = std::getenv("GW_ANY");
  return any && std::strchr(any, '0' + static_cast<int>(unknown)) ? Tag::any : Tag::nhwc;
}

}  // namespace

struct Convolution::Plan {
  // One of the three tensors, and how it gets to or from the layout that the primitive wants.
  struct Argument {
    int id;
    float* ConvolutionTensors::* tensor;
    bool is_result;
    Layout given, wanted;
    dnnl::reorder reorder;
    size_t reordered_at, rounded_at;
  };

  size_t Reserve(size_t size) { return std::exchange(bytes, bytes + (size + 63) / 64 * 64); }

  void Add(int id, float* ConvolutionTensors::* tensor, bool is_result, const Layout& given) {
    Argument added{id, tensor, is_result, given, description.query_md(dnnl::query::exec_arg_md, id),
                   {}, 0,      0};
    if (added.wanted != given) {
      const Layout& from = is_result ? added.wanted : given;
      const Layout& to = is_result ? given : added.wanted;
      added.reorder = dnnl::reorder(dnnl::reorder::primitive_desc(Engine(), from, Engine(), to));
      added.reordered_at = Reserve(added.wanted.get_size());
    }
    if (rounds && !is_result) added.rounded_at = Reserve(given.get_size());
    arguments.push_back(added);
  }

  dnnl::primitive_desc description;
  dnnl::primitive primitive;
  std::vector<Argument> arguments;
  bool rounds;
  size_t bytes = 0;
};

Convolution::Convolution(const ConvolutionKind& kind, const Geometry& geometry, int threads)
    : plan_(new Plan) {
  dnnl_threadpool_interop_set_max_concurrency(threads);
  Plan& plan = *plan_;
  const bool is_native = kind.is_bfloat16 && HasBfloat16();
  plan.rounds = kind.is_bfloat16 && !is_native;
  plan.description =
      Describe(kind, geometry, is_native ? Type::bf16 : Type::f32, ImageLayout(kind.unknown));
  plan.primitive = dnnl::primitive(plan.description);
  plan.Reserve(plan.description.scratchpad_desc().get_size());

  const Layouts given = LayoutsOf(geometry, Tag::nhwc, Tag::hwio, Type::f32, kind.unknown);
  const bool of_input = kind.unknown == Unknown::kInput;
  const bool of_filter = kind.unknown == Unknown::kFilter;
  const bool is_forward = kind.unknown == Unknown::kOutput;
  plan.Add(of_input ? DNNL_ARG_DIFF_SRC : DNNL_ARG_SRC, &ConvolutionTensors::input, of_input,
           given.input);
  plan.Add(of_filter ? DNNL_ARG_DIFF_WEIGHTS : DNNL_ARG_WEIGHTS, &ConvolutionTensors::filter,
           of_filter, given.filter);
  plan.Add(is_forward ? DNNL_ARG_DST : DNNL_ARG_DIFF_DST, &ConvolutionTensors::output, is_forward,
           given.output);
}

Convolution::~Convolution() = default;

size_t Convolution::workspace_bytes() const { return plan_->bytes; }

void Convolution::Run(const ConvolutionTensors& tensors, char* workspace, ThreadPool& pool) const {
  const Plan& plan = *plan_;
  dnnl::stream stream = dnnl::threadpool_interop::make_stream(Engine(), &pool);
  std::unordered_map<int, dnnl::memory> bound{
      {DNNL_ARG_SCRATCHPAD, {plan.description.scratchpad_desc(), Engine(), workspace}}};
  if (tensors.bias) {
    bound[DNNL_ARG_BIAS] = {plan.description.weights_desc(1), Engine(), tensors.bias};
  }
  for (const Plan::Argument& each : plan.arguments) {
    float* values = tensors.*each.tensor;
    if (plan.rounds && !each.is_result) {
      float* rounded = reinterpret_cast<float*>(workspace + each.rounded_at);
      RoundToBfloat16(values, each.given.get_size() / sizeof(float), rounded);
      values = rounded;
    }
    dnnl::memory given(each.given, Engine(), values);
    bound[each.id] =
        each.reorder ? dnnl::memory(each.wanted, Engine(), workspace + each.reordered_at) : given;
    if (each.reorder && !each.is_result) each.reorder.execute(stream, given, bound[each.id]);
  }
  plan.primitive.execute(stream, bound);
  for (const Plan::Argument& each : plan.arguments) {
    if (!each.reorder || !each.is_result) continue;
    dnnl::memory given(each.given, Engine(), tensors.*each.tensor);
    each.reorder.execute(stream, bound[each.id], given);
  }
  stream.wait();
}

}  // namespace gradwire

extern "C" __attribute__((visibility("default"))) bool gradwire_has_bfloat16() {
  return gradwire::HasBfloat16();
}

extern "C" __attribute__((visibility("default"))) const char* gradwire_onednn_description() {
  using gradwire::Has;
  static const std::string text =
      "oneDNN " + std::to_string(dnnl_version()->major) + "." +
      std::to_string(dnnl_version()->minor) + " with " +
      (Has(dnnl_cpu_isa_avx512_core) ? "AVX-512" : Has(dnnl_cpu_isa_avx2) ? "AVX2" : "SSE or AVX");
  return text.c_str();
}
