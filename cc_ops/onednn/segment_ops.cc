// A kernel for the sum of an embedding's gradient rows, whose stock one is slow on short rows.
#include <algorithm>

#include "onednn/shortcut.h"

namespace gradwire {
namespace {

// It adds in the stock order, and so gives the same bits.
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

GRADWIRE_OFFER("UnsortedSegmentSum", kFloat32Label, SegmentSumOp);

}  // namespace
}  // namespace gradwire
