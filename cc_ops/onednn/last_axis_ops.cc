// Kernels that cut, join, repeat and reduce along a short last axis, such as an image's channels.
// The stock ones spend more on starting a row than on its values.
#include <cstring>
#include <numeric>

#include "onednn/shortcut.h"

namespace gradwire {
namespace {

using Indices = tf::gtl::InlinedVector<Index, 8>;

// The stock kernels copy wider rows as fast, and sum them with less loss.
constexpr Index kWidestRow = 64;

Indices IndicesOf(const tf::Tensor& tensor) {
  const Index count = tensor.NumElements();
  if (tensor.dtype() == tf::DT_INT64) return {DataOf<Index>(tensor), DataOf<Index>(tensor) + count};
  return {DataOf<tf::int32>(tensor), DataOf<tf::int32>(tensor) + count};
}

bool HasRows(const tf::Tensor& tensor) { return tensor.dims() > 1 && tensor.NumElements() > 0; }

bool IsLastAxis(const tf::Tensor& axes, const tf::Tensor& tensor) {
  if (!HasRows(tensor) || axes.NumElements() != 1) return false;
  const Index axis = IndicesOf(axes)[0];
  return axis == -1 || axis == tensor.dims() - 1;
}

Index RowsOf(const tf::Tensor& tensor) { return tensor.NumElements() / WidthOf(tensor); }

// Some columns of a matrix.
struct Columns {
  float* first;
  Index stride;
};

// A last run overlaps the one before, where the width is no multiple of its length.
template <Index kRun>
void CopyInRuns(Columns from, Columns to, Index begin, Index end, Index width) {
  for (Index row = begin; row < end; ++row) {
    for (Index column = 0; column < width; column += kRun) {
      const Index at = std::min(column, width - kRun);
      std::memcpy(to.first + row * to.stride + at, from.first + row * from.stride + at,
                  kRun * sizeof(float));
    }
  }
}

void Copy(tf::OpKernelContext* context, Columns from, Columns to, Index rows, Index width) {
  const auto copy = width >= 8 ? CopyInRuns<8> : width >= 4 ? CopyInRuns<4> : CopyInRuns<1>;
  Share(context, rows, width, [&](Index begin, Index end) { copy(from, to, begin, end, width); });
}

bool Concatenate(tf::OpKernelContext* context) {
  const int parts = context->num_inputs() - 1;
  const tf::Tensor &first = context->input(0), &axis = context->input(parts);
  if (axis.dims() != 0 || !IsLastAxis(axis, first)) return false;
  Index width = 0;
  for (int index = 0; index < parts; ++index) {
    const tf::Tensor& part = context->input(index);
    if (!HasRows(part) || part.shape() != WithWidth(first, WidthOf(part))) return false;
    width += WidthOf(part);
  }
  if (width >= kWidestRow * parts) return false;
  float* to = Output(context, 0, WithWidth(first, width));
  for (int index = 0; index < parts; ++index) {
    const tf::Tensor& part = context->input(index);
    Copy(context, {DataOf<float>(part), WidthOf(part)}, {to, width}, RowsOf(part), WidthOf(part));
    to += WidthOf(part);
  }
  return true;
}

// Each output gets the next columns, from `start` on.
bool Cut(tf::OpKernelContext* context, const tf::Tensor& whole, Index start,
         const Indices& widths) {
  const auto is_part = [&](Index width) {
    return 0 < width && width < std::min(WidthOf(whole), kWidestRow);
  };
  if (!std::all_of(widths.begin(), widths.end(), is_part)) return false;
  int index = 0;
  for (const Index width : widths) {
    float* to = Output(context, index++, WithWidth(whole, width));
    Copy(context, {DataOf<float>(whole) + start, WidthOf(whole)}, {to, width}, RowsOf(whole),
         width);
    start += width;
  }
  return true;
}

bool SplitEvenly(tf::OpKernelContext* context) {
  const tf::Tensor &axis = context->input(0), &whole = context->input(1);
  const int parts = context->num_outputs();
  if (axis.dims() != 0 || !IsLastAxis(axis, whole) || WidthOf(whole) % parts) return false;
  if (WidthOf(whole) == parts) return false;  // Single columns, where the stock one is faster.
  return Cut(context, whole, 0, Indices(static_cast<size_t>(parts), WidthOf(whole) / parts));
}

bool SplitUnevenly(tf::OpKernelContext* context) {
  const tf::Tensor &whole = context->input(0), &sizes = context->input(1);
  if (!IsLastAxis(context->input(2), whole)) return false;
  if (sizes.shape() != tf::TensorShape{context->num_outputs()}) return false;
  const Indices widths = IndicesOf(sizes);
  if (std::accumulate(widths.begin(), widths.end(), Index{0}) != WidthOf(whole)) return false;
  return Cut(context, whole, 0, widths);
}

// The gradient of a concatenation.
bool SliceColumns(tf::OpKernelContext* context) {
  const tf::Tensor& whole = context->input(0);
  const tf::TensorShape axes{whole.dims()};
  if (!HasRows(whole)) return false;
  if (context->input(1).shape() != axes || context->input(2).shape() != axes) return false;
  const Indices starts = IndicesOf(context->input(1)), sizes = IndicesOf(context->input(2));
  for (size_t axis = 0; axis + 1 < sizes.size(); ++axis) {
    if (starts[axis] != 0 || sizes[axis] != whole.dim_size(static_cast<int>(axis))) return false;
  }
  if (starts.back() < 0 || sizes.back() > WidthOf(whole) - starts.back()) return false;
  return Cut(context, whole, starts.back(), {sizes.back()});
}

// The gradient of a sum.
bool RepeatColumn(tf::OpKernelContext* context) {
  const tf::Tensor &input = context->input(0), &multiples = context->input(1);
  if (!HasRows(input) || WidthOf(input) != 1) return false;
  if (multiples.shape() != tf::TensorShape{input.dims()}) return false;
  const Indices counts = IndicesOf(multiples);
  const Index width = counts.back();
  if (width < 2 || std::count(counts.begin(), counts.end(), 1) != input.dims() - 1) return false;
  const float* from = DataOf<float>(input);
  float* to = Output(context, 0, WithWidth(input, width));
  Share(context, RowsOf(input), width, [=](Index begin, Index end) {
    for (Index row = begin; row < end; ++row) std::fill_n(to + row * width, width, from[row]);
  });
  return true;
}

template <float Reduce(const float* row, Index width), Index kWidest = kWidestRow>
class ReductionOp : public ShortcutOp {
  using ShortcutOp::ShortcutOp;

  bool TakeShortcut(tf::OpKernelContext* context) override {
    const tf::Tensor& input = context->input(0);
    if (!IsLastAxis(context->input(1), input)) return false;
    const Index width = WidthOf(input);
    if (width < 2 || width > kWidest) return false;
    tf::TensorShape shape = WithWidth(input, 1);
    if (!keeps_axis_) shape.RemoveLastDims(1);
    const float* from = DataOf<float>(input);
    float* to = Output(context, 0, shape);
    Share(context, RowsOf(input), width, [=](Index begin, Index end) {
      for (Index row = begin; row < end; ++row) to[row] = Reduce(from + row * width, width);
    });
    return true;
  }

  const bool keeps_axis_ = AttributeOf<bool>(def(), "keep_dims");
};

float SumOf(const float* row, Index width) {
  using Four = float __attribute__((vector_size(16), aligned(4), may_alias));
  Four sums{};
  Index at = 0;
  for (; at + 4 <= width; at += 4) sums += *reinterpret_cast<const Four*>(row + at);
  float sum = (sums[0] + sums[2]) + (sums[1] + sums[3]);
#pragma GCC unroll 3
  for (Index rest = 0; rest < width % 4; ++rest) sum += row[at + rest];
  return sum;
}

float MeanOf(const float* row, Index width) {
  return SumOf(row, width) / static_cast<float>(width);
}

// Passes over a NaN, as the stock kernel does.
float MaxOf(const float* row, Index width) {
  float largest = -__builtin_inff();
  for (Index at = 0; at < width; ++at) largest = row[at] > largest ? row[at] : largest;
  return largest;
}

GRADWIRE_OFFER("ConcatV2", kFloat32Label, PlainOp<Concatenate>);
GRADWIRE_OFFER("Split", kFloat32Label, PlainOp<SplitEvenly>);
GRADWIRE_OFFER("SplitV", kFloat32Label, PlainOp<SplitUnevenly>);
GRADWIRE_OFFER("Slice", kFloat32Label, PlainOp<SliceColumns>);
GRADWIRE_OFFER("Tile", kFloat32Label, PlainOp<RepeatColumn>);
GRADWIRE_OFFER("Sum", kFloat32Label, ReductionOp<SumOf>);
GRADWIRE_OFFER("Mean", kFloat32Label, ReductionOp<MeanOf>);
GRADWIRE_OFFER("Max", kFloat32Label, ReductionOp<MaxOf, 7>);

}  // namespace
}  // namespace gradwire
