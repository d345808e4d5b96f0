#include "onednn/convolution.h"

#include <algorithm>
#include <cstring>
#include <stdexcept>
#include <string>
#include <unordered_map>
#include <vector>

#include "oneapi/dnnl/dnnl.hpp"
#include "oneapi/dnnl/dnnl_threadpool.hpp"
#include "onednn/products.h"
#include "onednn/winograd.h"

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

// A scratchpad of oneDNN's own would tie a primitive to the thread that made it.
dnnl::primitive_attr Attributes() {
  dnnl::primitive_attr attributes;
  attributes.set_scratchpad_mode(dnnl::scratchpad_mode::user);
  attributes.set_deterministic(true);
  return attributes;
}

struct Layouts {
  Layout input, filter, output;
};

Layouts LayoutsOf(const Geometry& g, Tag filter, Type operands, Unknown unknown) {
  const Tag images = Tag::nhwc;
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

dnnl::primitive_desc Describe(const ConvolutionKind& kind, const Geometry& g, Type operands) {
  const dnnl::memory::dims strides{g.rows.stride, g.columns.stride};
  const dnnl::memory::dims gaps{g.rows.dilation - 1, g.columns.dilation - 1};
  const dnnl::memory::dims before{g.rows.before, g.columns.before};
  const dnnl::memory::dims after{g.rows.after, g.columns.after};
  const auto direct = dnnl::algorithm::convolution_direct;
  const auto attributes = Attributes();

  Layouts l = LayoutsOf(g, Tag::any, operands, Unknown::kOutput);
  const Layout bias = kind.has_bias ? Layout({g.output_channels}, Type::f32, Tag::a) : Layout();
  const dnnl::convolution_forward::primitive_desc forward(
      Engine(), dnnl::prop_kind::forward_training, direct, l.input, l.filter, bias, l.output,
      strides, gaps, before, after, attributes);
  if (kind.unknown == Unknown::kOutput) return forward;
  l = LayoutsOf(g, Tag::any, operands, kind.unknown);
  if (kind.unknown == Unknown::kInput) {
    return dnnl::convolution_backward_data::primitive_desc(Engine(), direct, l.input, l.filter,
                                                           l.output, strides, gaps, before, after,
                                                           forward, attributes);
  }
  dnnl::convolution_backward_weights::primitive_desc found(Engine(), direct, l.input, l.filter,
                                                           l.output, strides, gaps, before, after,
                                                           forward, attributes);
  // With a stride and less than a vector of channels, oneDNN 3.13's kernels for 1x1 filters write
  // past their scratchpad.
  const bool may_overrun = g.input_channels < 16 && (g.rows.stride > 1 || g.columns.stride > 1);
  while (may_overrun && std::strstr(found.impl_info_str(), "1x1")) {
    if (!found.next_impl()) throw std::runtime_error("oneDNN has no safe kernel for this filter");
  }
  return found;
}

// With few tiles, transforming the filter costs more than the multiplications that are saved.
bool SuitsWinograd(const ConvolutionKind& kind, const Geometry& g) {
  int64_t tiles = g.batch, pixels = g.batch;
  for (const Axis& axis : {g.rows, g.columns}) {
    if (axis.filter != 3 || axis.stride != 1 || axis.dilation != 1) return false;
    tiles *= (axis.output + winograd::kTileSide - 1) / winograd::kTileSide;
    pixels *= axis.output;
  }
  const int64_t fewest = g.input_channels * g.output_channels > 256 * 128 ? 256 : 96;
  return kind.allows_winograd && Has(dnnl_cpu_isa_avx2) && pixels >= fewest &&
         pixels >= 8 * tiles && g.input_channels % winograd::kFewestLanes == 0 &&
         g.output_channels >= winograd::kFewestLanes && kind.activation != Activation::kRelu6;
}

// Patches are multiplied at nearly the processor's peak. So oneDNN's direct convolution has only
// their copy to save, which counts where there are few output channels. oneDNN pays
// for reordering the filter, and works row by row. The limits are from `bench convolutions`.
bool SuitsPrimitive(const ConvolutionKind& kind, const Geometry& g) {
  const int64_t inputs = g.input_channels, outputs = g.output_channels;
  const int64_t taps = g.rows.filter * g.columns.filter;
  const int64_t pixels = g.batch * g.rows.output * g.columns.output;
  const int64_t stride = std::max(g.rows.stride, g.columns.stride);
  if (taps == 1) return false;
  // A sequence may have another length in each step, whose code takes a millisecond to generate.
  const int64_t fewest_products = g.rows.input == 1 ? 1 << 26 : 1 << 20;
  const bool is_small = pixels * taps * inputs * outputs < fewest_products || g.columns.output < 4;
  if (is_small || stride > 2) return false;

  if (kind.unknown == Unknown::kOutput) {
    const bool has_few = HasAvx512() ? outputs <= 64 : outputs <= 32 && outputs % 8 == 0;
    const bool suits_rows = g.columns.output >= 16 && g.columns.filter <= 32;
    return has_few && suits_rows && pixels >= 32 * outputs;
  }
  if (kind.unknown == Unknown::kFilter) {
    // It walks an image once for each block of channels, and reorders what a stride skips too.
    const int64_t row = g.columns.input * inputs;
    const bool is_cached = row <= 1 << 15 && g.rows.input * row <= 1 << 19;
    return outputs <= (HasAvx512() ? 128 : 32) && pixels >= 2 * outputs && is_cached &&
           taps >= stride * stride;
  }
  // The input's channels fill the lanes, and each of its pixels costs a whole filter.
  const bool is_dense = stride == 1 && 2 * g.batch * g.rows.input * g.columns.input <= 3 * pixels;
  if (!is_dense || inputs < 16 || TransposesProduct(pixels, outputs, taps * inputs)) return false;
  if (HasAvx512()) return outputs <= 4 * inputs;
  return outputs <= 2 * inputs && g.columns.filter <= 5 && (outputs <= 64 || pixels <= 256);
}

const winograd::Kernel& WinogradFor(const Geometry& g) {
  const bool fills_lanes = g.input_channels % 16 == 0 && g.output_channels >= 16;
  return fills_lanes && HasAvx512() ? winograd::kAvx512 : winograd::kAvx2;
}

}  // namespace

bool HasAvx512() { return Has(dnnl_cpu_isa_avx512_core); }

struct Convolution::Plan {
  // One of the three tensors, and how it gets to or from the layout that the primitive wants.
  struct Argument {
    int id;
    float* ConvolutionTensors::* tensor;
    bool is_result;
    Layout given;
    size_t rounded_at = 0;
    Layout wanted = {};
    dnnl::reorder reorder = {};
    Layout scratchpad = {};
    size_t reordered_at = 0;
  };

  size_t Reserve(size_t size) { return std::exchange(bytes, bytes + (size + 63) / 64 * 64); }

  void PlanPrimitive(Type operands) {
    description = Describe(kind, geometry, operands);
    // Its plain loops take a hundred times as long.
    if (std::strstr(description.impl_info_str(), "ref:")) return;
    primitive = dnnl::primitive(description);
    size_t most = description.scratchpad_desc().get_size();
    for (Argument& each : arguments) {
      each.wanted = description.query_md(dnnl::query::exec_arg_md, each.id);
      if (each.wanted == each.given) continue;
      const Layout& from = each.is_result ? each.wanted : each.given;
      const Layout& to = each.is_result ? each.given : each.wanted;
      const dnnl::reorder::primitive_desc found(Engine(), from, Engine(), to, Attributes());
      each.reorder = dnnl::reorder(found);
      each.reordered_at = Reserve(each.wanted.get_size());
      each.scratchpad = found.scratchpad_desc();
      most = std::max(most, each.scratchpad.get_size());
    }
    // They take turns with it. It comes last, where the fuzzer sees a kernel that overruns it.
    scratchpad_at = Reserve(most);
  }

  void RunPrimitive(const ConvolutionTensors& tensors, char* workspace, ThreadPool& pool) const {
    dnnl::stream stream = dnnl::threadpool_interop::make_stream(Engine(), &pool);
    char* scratchpad = workspace + scratchpad_at;
    const auto reorder = [&](const Argument& each, dnnl::memory from, dnnl::memory to) {
      each.reorder.execute(stream,
                           {{DNNL_ARG_FROM, from},
                            {DNNL_ARG_TO, to},
                            {DNNL_ARG_SCRATCHPAD, {each.scratchpad, Engine(), scratchpad}}});
    };
    std::unordered_map<int, dnnl::memory> bound{
        {DNNL_ARG_SCRATCHPAD, {description.scratchpad_desc(), Engine(), scratchpad}}};
    if (tensors.bias) bound[DNNL_ARG_BIAS] = {description.weights_desc(1), Engine(), tensors.bias};
    for (const Argument& each : arguments) {
      dnnl::memory given(each.given, Engine(), tensors.*each.tensor);
      bound[each.id] =
          each.reorder ? dnnl::memory(each.wanted, Engine(), workspace + each.reordered_at) : given;
      if (each.reorder && !each.is_result) reorder(each, given, bound[each.id]);
    }
    primitive.execute(stream, bound);
    for (const Argument& each : arguments) {
      if (!each.reorder || !each.is_result) continue;
      reorder(each, bound[each.id], {each.given, Engine(), tensors.*each.tensor});
    }
    stream.wait();
    const int64_t pixels = geometry.batch * geometry.rows.output * geometry.columns.output;
    Activate(tensors.output, pixels, geometry.output_channels, nullptr, kind.activation, pool);
  }

  ConvolutionKind kind;
  Geometry geometry;
  std::vector<Argument> arguments;
  // Stands in for bfloat16 on a processor that lacks it.
  bool rounds;
  // Without these two or Winograd's kernel, the patches are multiplied.
  dnnl::primitive_desc description;
  dnnl::primitive primitive;
  const winograd::Kernel* winograd = nullptr;
  size_t scratchpad_at = 0, bytes = 0;
};

Convolution::Convolution(const ConvolutionKind& kind, const Geometry& geometry, int threads)
    : plan_(new Plan) {
  Plan& plan = *plan_;
  plan.kind = kind, plan.geometry = geometry;
  const Layouts given = LayoutsOf(geometry, Tag::hwio, Type::f32, kind.unknown);
  const bool of_input = kind.unknown == Unknown::kInput;
  const bool of_filter = kind.unknown == Unknown::kFilter;
  const bool is_forward = kind.unknown == Unknown::kOutput;
  using Tensors = ConvolutionTensors;
  plan.arguments = {
      {of_input ? DNNL_ARG_DIFF_SRC : DNNL_ARG_SRC, &Tensors::input, of_input, given.input},
      {of_filter ? DNNL_ARG_DIFF_WEIGHTS : DNNL_ARG_WEIGHTS, &Tensors::filter, of_filter,
       given.filter},
      {is_forward ? DNNL_ARG_DST : DNNL_ARG_DIFF_DST, &Tensors::output, is_forward, given.output}};

  const bool is_native = kind.is_bfloat16 && HasBfloat16();
  if (!is_native && SuitsWinograd(kind, geometry)) {
    plan.winograd = &WinogradFor(geometry);
    plan.Reserve(plan.winograd->workspace_bytes(kind.unknown, geometry, threads));
  } else {
    dnnl_threadpool_interop_set_max_concurrency(threads);
    if (is_native || SuitsPrimitive(kind, geometry))
      plan.PlanPrimitive(is_native ? Type::bf16 : Type::f32);
    if (!plan.primitive) plan.Reserve(patches::WorkspaceBytes(geometry, threads));
  }
  plan.rounds = kind.is_bfloat16 && !(is_native && plan.primitive);
  for (Plan::Argument& each : plan.arguments) {
    if (plan.rounds && !each.is_result) each.rounded_at = plan.Reserve(each.given.get_size());
  }
}

Convolution::~Convolution() = default;

size_t Convolution::workspace_bytes() const { return plan_->bytes; }

void Convolution::Run(ConvolutionTensors tensors, char* workspace, ThreadPool& pool) const {
  const Plan& plan = *plan_;
  for (const Plan::Argument& each : plan.arguments) {
    if (!plan.rounds || each.is_result) continue;
    float* rounded = reinterpret_cast<float*>(workspace + each.rounded_at);
    RoundToBfloat16(tensors.*each.tensor, each.given.get_size() / sizeof(float), rounded);
    tensors.*each.tensor = rounded;
  }
  if (plan.primitive) return plan.RunPrimitive(tensors, workspace, pool);
  (plan.winograd ? plan.winograd->run : patches::Run)(plan.kind, plan.geometry, tensors, workspace,
                                                      pool);
}

}  // namespace gradwire

extern "C" __attribute__((visibility("default"))) bool gradwire_has_bfloat16() {
  return gradwire::HasBfloat16();
}

extern "C" __attribute__((visibility("default"))) const char* gradwire_onednn_description() {
  using gradwire::Has;
  using gradwire::HasAvx512;
  static const std::string text = "oneDNN " + std::to_string(dnnl_version()->major) + "." +
                                  std::to_string(dnnl_version()->minor) + " with " +
                                  (HasAvx512()              ? "AVX-512"
                                   : Has(dnnl_cpu_isa_avx2) ? "AVX2"
                                                            : "SSE or AVX");
  return text.c_str();
}
