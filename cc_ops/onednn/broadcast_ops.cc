// Kernels for broadcasts along the last axis, as in a layer norm or a softmax, where the stock ones
// divide to find each element. They give the same bits, and pass any other shapes on to those.
#include <functional>

#include "onednn/labelling.h"

namespace gradwire {
namespace {

// Above this, the stock kernels' threads may gain more.
constexpr Index kMostElements = 1 << 18;

class ShortcutOp : public tf::OpKernel {
 public:
  explicit ShortcutOp(tf::OpKernelConstruction* context) : OpKernel(context) {
    tf::NodeDef unlabelled = context->def();
    unlabelled.mutable_attr()->erase("_kernel");
    tf::Status status;
    stock_ = tf::CreateOpKernel(context->device_type(), context->device(),
                                context->device()->GetAllocator({}), unlabelled,
                                context->graph_def_version(), &status);
    OP_REQUIRES_OK(context, status);
  }

  void Compute(tf::OpKernelContext* context) final {
    if (!TakeShortcut(context)) stock_->Compute(context);
  }

 protected:
  virtual bool TakeShortcut(tf::OpKernelContext* context) = 0;

 private:
  std::unique_ptr<tf::OpKernel> stock_;
};

Index WidthOf(const tf::Tensor& tensor) { return tensor.dim_size(tensor.dims() - 1); }

// Whether `part` has one value for each row of `whole`.
bool IsColumn(const tf::Tensor& part, const tf::Tensor& whole) {
  if (part.dims() != whole.dims() || WidthOf(part) != 1) return false;
  for (int axis = 0; axis + 1 < part.dims(); ++axis) {
    if (part.dim_size(axis) != whole.dim_size(axis)) return false;
  }
  return true;
}

template <typename Operation>
class BinaryOp : public ShortcutOp {
 public:
  using ShortcutOp::ShortcutOp;
  static bool Accepts(const tf::AttrSlice&) { return true; }

 protected:
  bool TakeShortcut(tf::OpKernelContext* context) override {
    const Index first = context->input(0).NumElements(), second = context->input(1).NumElements();
    if (first == second || std::min(first, second) < 2) return false;
    if (std::max(first, second) > kMostElements) return false;
    if (first > second) return Apply(context, 0, Operation());
    return Apply(context, 1, [](float whole, float part) { return Operation()(part, whole); });
  }

 private:
  template <typename Combine>
  static bool Apply(tf::OpKernelContext* context, int larger, Combine combine) {
    const tf::Tensor &whole = context->input(larger), &part = context->input(1 - larger);
    const Index width = WidthOf(whole), size = whole.NumElements();
    const bool is_row = part.dims() == 1 && WidthOf(part) == width;
    if (!is_row && !IsColumn(part, whole)) return false;
    tf::Tensor* result = nullptr;
    if (!context->forward_input_or_allocate_output({larger}, 0, whole.shape(), &result).ok()) {
      return false;
    }
    const float *from = DataOf<float>(whole), *other = DataOf<float>(part);
    float* to = DataOf<float>(*result);
    for (Index at = 0, row = 0; at < size; at += width, ++row) {
      const float each = other[is_row ? 0 : row];
#pragma GCC ivdep
      for (Index i = 0; i < width; ++i) {
        to[at + i] = combine(from[at + i], is_row ? other[i] : each);
      }
    }
    return true;
  }
};

// The gradient of a sum over the last axis.
class TileOp : public ShortcutOp {
 public:
  using ShortcutOp::ShortcutOp;
  static bool Accepts(const tf::AttrSlice& node) {
    return AttributeOf<tf::DataType>(node, "Tmultiples") == tf::DT_INT32;
  }

 protected:
  bool TakeShortcut(tf::OpKernelContext* context) override {
    const tf::Tensor &input = context->input(0), &multiples = context->input(1);
    const int last = input.dims() - 1;
    if (last < 0 || WidthOf(input) != 1 || multiples.shape() != tf::TensorShape{last + 1}) {
      return false;
    }
    const tf::int32* counts = DataOf<tf::int32>(multiples);
    const Index rows = input.NumElements(), width = counts[last];
    if (std::count(counts, counts + last, 1) != last) return false;
    if (width < 2 || rows * width > kMostElements) return false;
    tf::TensorShape shape = input.shape();
    shape.set_dim(last, width);
    tf::Tensor* result = nullptr;
    if (!context->allocate_output(0, shape, &result).ok()) return false;
    const float* from = DataOf<float>(input);
    float* to = DataOf<float>(*result);
    for (Index row = 0; row < rows; ++row) std::fill_n(to + row * width, width, from[row]);
    return true;
  }
};

GRADWIRE_OFFER("Add", kFloat32Label, BinaryOp<std::plus<float>>);
GRADWIRE_OFFER("AddV2", kFloat32Label, BinaryOp<std::plus<float>>);
GRADWIRE_OFFER("Sub", kFloat32Label, BinaryOp<std::minus<float>>);
GRADWIRE_OFFER("Mul", kFloat32Label, BinaryOp<std::multiplies<float>>);
GRADWIRE_OFFER("Tile", kFloat32Label, TileOp);

}  // namespace
}  // namespace gradwire
