// Kernels for arithmetic and activations. The stock ones divide to find each element of a
// broadcast, choose between values without vector instructions, and are slow to start.
#include <immintrin.h>

#include <cstring>
#include <functional>

#include "onednn/shortcut.h"

namespace gradwire {
namespace {

// Above this, the threads of the stock arithmetic may gain more.
constexpr Index kMostElements = 1 << 18;

// Combines the `larger` input with the other: one of its shape, a scalar, a row or a column.
template <typename Combine>
bool Broadcast(tf::OpKernelContext* context, int larger, Combine combine) {
  const tf::Tensor &whole = context->input(larger), &part = context->input(1 - larger);
  if (part.dims() > whole.dims()) return false;
  const bool is_alike = part.IsSameSize(whole), is_flat = is_alike || part.NumElements() == 1;
  const Index size = whole.NumElements(), width = is_flat ? size : WidthOf(whole);
  const bool is_row = is_alike || (part.dims() == 1 && WidthOf(part) == width);
  if (!is_flat && !is_row && part.shape() != WithWidth(whole, 1)) return false;
  float* to = Output(context, 0, whole.shape(), {0, 1});
  const float *from = DataOf<float>(whole), *other = DataOf<float>(part);
  for (Index at = 0, row = 0; at < size; at += width, ++row) {
    const float each = other[is_row ? 0 : row];
#pragma GCC ivdep
    for (Index i = 0; i < width; ++i) {
      to[at + i] = combine(from[at + i], is_row ? other[i] : each);
    }
  }
  return true;
}

// Gives the stock bits.
template <typename Operation>
bool Calculate(tf::OpKernelContext* context) {
  const Index first = context->input(0).NumElements(), second = context->input(1).NumElements();
  if (std::min(first, second) == 0 || std::max(first, second) > kMostElements) return false;
  if (first >= second) return Broadcast(context, 0, Operation());
  return Broadcast(context, 1, [](float whole, float part) { return Operation()(part, whole); });
}

// Sets each element of the result to value(element), if all inputs have one shape.
template <typename Value>
bool Fill(tf::OpKernelContext* context, std::initializer_list<int> reusable, const Value value) {
  const tf::Tensor& first = context->input(0);
  for (int input = 1; input < context->num_inputs(); ++input) {
    if (!context->input(input).IsSameSize(first)) return false;
  }
  if (first.NumElements() == 0) return false;
  float* to = Output(context, 0, first.shape(), reusable);
  Share(context, first.NumElements(), 1, [=](Index begin, Index end) {
#pragma GCC ivdep
    for (Index i = begin; i < end; ++i) to[i] = value(i);
  });
  return true;
}

template <float Pass(float gradient, float activation)>
bool ActivationGradient(tf::OpKernelContext* context) {
  const float *gradient = DataOf<float>(context->input(0)), *x = DataOf<float>(context->input(1));
  return Fill(context, {0, 1}, [=](Index i) { return Pass(gradient[i], x[i]); });
}

float PassRelu(float gradient, float x) { return gradient * (x > 0 ? 1.0f : 0.0f); }
float PassElu(float gradient, float y) { return gradient * (y < 0 ? y + 1 : 1.0f); }

bool Select(tf::OpKernelContext* context) {
  const tf::uint8* is_first = DataOf<tf::uint8>(context->input(0));
  const float *one = DataOf<float>(context->input(1)), *other = DataOf<float>(context->input(2));
  return Fill(context, {1, 2}, [=](Index i) {
    const float first = one[i], second = other[i];
    return is_first[i] ? first : second;
  });
}

template <__m256 Function(__m256)>
class ActivationOp : public ShortcutOp {
 public:
  using ShortcutOp::ShortcutOp;

  // A vector's exponential rounds otherwise than the stock kernel's, also to and from 0.
  static bool Accepts(const tf::AttrSlice&) { return Chosen() >= Choice::kWinograd; }

 protected:
  bool TakeShortcut(tf::OpKernelContext* context) override {
    const tf::Tensor& input = context->input(0);
    if (input.NumElements() == 0) return false;
    const float* from = DataOf<float>(input);
    float* to = Output(context, 0, input.shape(), {0});
    Share(context, input.NumElements(), 4, [=](Index at, Index end) {
      for (; at + 8 <= end; at += 8) {
        _mm256_storeu_ps(to + at, Function(_mm256_loadu_ps(from + at)));
      }
      // The rest takes the same path, so that it does not matter where a thread's part ends.
      const size_t bytes = static_cast<size_t>(end - at) * sizeof(float);
      __m256 rest{};
      std::memcpy(&rest, from + at, bytes);
      rest = Function(rest);
      std::memcpy(to + at, &rest, bytes);
    });
    return true;
  }
};

__m256 Elu(__m256 x) {
  const __m256 is_negative = _mm256_cmp_ps(x, __m256{}, _CMP_LT_OQ);
  return _mm256_blendv_ps(x, Eigen::internal::pexp(_mm256_and_ps(x, is_negative)) - 1, is_negative);
}

// max(x, 0) + ln(1 + e^-|x|). The last term makes up for what the sum with 1 has rounded away.
__m256 Softplus(__m256 x) {
  const __m256 small = Eigen::internal::pexp(_mm256_or_ps(x, _mm256_set1_ps(-0.0f)));
  const __m256 sum = 1 + small;
  return _mm256_max_ps(__m256{}, x) + (Eigen::internal::plog(sum) + (small - (sum - 1)) / sum);
}

GRADWIRE_OFFER("Add", kFloat32Label, PlainOp<Calculate<std::plus<float>>>);
GRADWIRE_OFFER("AddV2", kFloat32Label, PlainOp<Calculate<std::plus<float>>>);
GRADWIRE_OFFER("Sub", kFloat32Label, PlainOp<Calculate<std::minus<float>>>);
GRADWIRE_OFFER("Mul", kFloat32Label, PlainOp<Calculate<std::multiplies<float>>>);
GRADWIRE_OFFER("Select", kFloat32Label, PlainOp<Select>);
GRADWIRE_OFFER("Elu", kFloat32Label, ActivationOp<Elu>);
GRADWIRE_OFFER("Softplus", kFloat32Label, ActivationOp<Softplus>);
GRADWIRE_OFFER("ReluGrad", kFloat32Label, PlainOp<ActivationGradient<PassRelu>>);
GRADWIRE_OFFER("EluGrad", kFloat32Label, PlainOp<ActivationGradient<PassElu>>);

}  // namespace
}  // namespace gradwire
