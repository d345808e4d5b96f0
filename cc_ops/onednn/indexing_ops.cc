// Kernels for the gradients of looking up rows and of slicing.
#include <algorithm>

#include "onednn/shortcut.h"
#include "tensorflow/core/util/strided_slice_op.h"

namespace gradwire {
namespace {

// The stock one is slow on short rows. This adds in the same order, and so gives the same bits.
class SegmentSumOp : public ShortcutOp {
 public:
  using ShortcutOp::ShortcutOp;

 protected:
  bool TakeShortcut(tf::OpKernelContext* context) override {
    const tf::Tensor &rows = context->input(0), &ids = context->input(1);
    const tf::Tensor& count = context->input(2);
    if (ids.dims() != 1 || rows.dims() != 2 || count.dims() != 0) return false;
    if (ids.dim_size(0) != rows.dim_size(0) || count.dtype() != tf::DT_INT32) return false;
    const Index segments = *DataOf<tf::int32>(count);
    return ids.dtype() == tf::DT_INT32 ? Sum(context, DataOf<tf::int32>(ids), segments)
                                       : Sum(context, DataOf<tf::int64>(ids), segments);
  }

 private:
  template <typename Id>
  static bool Sum(tf::OpKernelContext* context, const Id* ids, Index segments) {
    const tf::Tensor& rows = context->input(0);
    const Index count = rows.dim_size(0), width = rows.dim_size(1);
    const auto is_beyond = [=](Id id) { return id >= segments; };
    if (segments < 0 || std::any_of(ids, ids + count, is_beyond)) return false;
    float* sums = Output(context, 0, {segments, width});
    std::fill_n(sums, segments * width, 0.0f);
    const float* row = DataOf<float>(rows);
    for (Index number = 0; number < count; ++number, row += width) {
      if (ids[number] < 0) continue;
      float* sum = sums + ids[number] * width;
#pragma GCC ivdep
      for (Index at = 0; at < width; ++at) sum[at] += row[at];
    }
    return true;
  }
};

// The stock one works out each element's place by itself. This copies whole runs.
class SliceGradientOp : public ShortcutOp {
 public:
  using ShortcutOp::ShortcutOp;

 protected:
  bool TakeShortcut(tf::OpKernelContext* context) override {
    const tf::Tensor &sizes = context->input(0), &gradient = context->input(4);
    tf::TensorShape whole, part, sliced;
    if (sizes.dtype() != tf::DT_INT32 || sizes.dims() != 1) return false;
    if (!tf::TensorShapeUtils::MakeShape(sizes.vec<tf::int32>(), &whole).ok()) return false;
    bool unused[3];
    tf::gtl::InlinedVector<tf::int64, 4> begin, end, steps;
    const tf::Status status =
        tf::ValidateStridedSliceOp(&context->input(1), &context->input(2), context->input(3), whole,
                                   masks_[0], masks_[1], masks_[2], masks_[3], masks_[4], &part,
                                   &sliced, unused, unused + 1, unused + 2, &begin, &end, &steps);
    if (!status.ok() || sliced != gradient.shape() || part.num_elements() == 0) return false;
    if (std::any_of(steps.begin(), steps.end(), [](Index step) { return step != 1; })) return false;

    int cut = whole.dims() - 1;  // The last axis that is not taken whole.
    Index below = 1;
    while (cut >= 0 && part.dim_size(cut) == whole.dim_size(cut)) below *= whole.dim_size(cut--);
    if (cut < 0 || below * part.dim_size(cut) < kShortestRun) return false;

    const Index run = below * part.dim_size(cut);
    float *result = Output(context, 0, whole), *filled = result;
    for (Index number = 0; number * run < part.num_elements(); ++number) {
      Index start = begin[cut] * below, stride = below, rest = number;
      for (int axis = cut - 1; axis >= 0; rest /= part.dim_size(axis--)) {
        stride *= whole.dim_size(axis + 1);
        start += (begin[axis] + rest % part.dim_size(axis)) * stride;
      }
      std::fill(filled, result + start, 0.0f);
      filled = std::copy_n(DataOf<float>(gradient) + number * run, run, result + start);
    }
    std::fill(filled, result + whole.num_elements(), 0.0f);
    return true;
  }

 private:
  static constexpr Index kShortestRun = 16;

  int Mask(const std::string& name) const {
    return AttributeOf<tf::int32>(def(), (name + "_mask").c_str());
  }

  const int masks_[5] = {Mask("begin"), Mask("end"), Mask("ellipsis"), Mask("new_axis"),
                         Mask("shrink_axis")};
};

GRADWIRE_OFFER("UnsortedSegmentSum", kFloat32Label, SegmentSumOp);
GRADWIRE_OFFER("StridedSliceGrad", kFloat32Label, SliceGradientOp);

}  // namespace
}  // namespace gradwire
