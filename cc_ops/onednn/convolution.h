// A 2-D convolution or one of its two gradients through oneDNN, on TensorFlow's layouts.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <memory>

#include "oneapi/dnnl/dnnl_threadpool_iface.hpp"

namespace gradwire {

using ThreadPool = dnnl::threadpool_interop::threadpool_iface;

// Whether oneDNN may use it.
bool HasAvx512();

// Which of the three tensors is computed from the other two.
enum class Unknown { kOutput, kInput, kFilter };

enum class Activation { kNone, kRelu, kRelu6, kElu };

// One spatial axis. A dilation of 1 leaves no gaps.
struct Axis {
  int64_t input, filter, output, stride, dilation, before, after;
};

struct Geometry {
  int64_t batch, input_channels, output_channels;
  Axis rows, columns;
};

struct ConvolutionKind {
  Unknown unknown;
  // Rounds both operands to bfloat16. Sums and results are float32 either way.
  bool is_bfloat16;
  bool allows_winograd;
  bool has_bias;
  Activation activation;
};

// Images are NHWC, and filters HWIO. For a gradient, each is the gradient where that makes sense.
struct ConvolutionTensors {
  float *input, *filter, *output, *bias;
};

// It chooses its algorithm by the shapes and the processor's instructions, and not by a clock, so
// that a job's results repeat. An ELU is left to the caller.
class Convolution {
 public:
  // The order of its sums, and so the last bits of its results, depend on `threads`.
  Convolution(const ConvolutionKind& kind, const Geometry& geometry, int threads);
  ~Convolution();

  size_t workspace_bytes() const;

  // May be called from several threads at once, each with its own workspace, aligned to 64 bytes.
  void Run(ConvolutionTensors tensors, char* workspace, ThreadPool& pool) const;

 private:
  struct Plan;
  std::unique_ptr<Plan> plan_;
};

}  // namespace gradwire
