// A kernel for an op's common cases. The stock one takes the others, and reports all errors.
#pragma once

#include <memory>

#include "onednn/convolution.h"
#include "onednn/labelling.h"

namespace gradwire {

class ShortcutOp : public CatchingOp {
 public:
  explicit ShortcutOp(tf::OpKernelConstruction* context) : CatchingOp(context) {
    tf::NodeDef unlabelled = context->def();
    unlabelled.mutable_attr()->erase("_kernel");
    stock_ = tf::CreateOpKernel(context->device_type(), context->device(),
                                context->device()->GetAllocator({}), unlabelled,
                                context->graph_def_version(), &stock_status_);
  }

  static bool Accepts(const tf::AttrSlice&) { return true; }

 protected:
  void Run(tf::OpKernelContext* context) final {
    if (TakeShortcut(context)) return;
    Require(stock_status_);
    stock_->Compute(context);
  }

  // There is none for the gradients of a dilated convolution.
  bool HasStockKernel() const { return stock_status_.ok(); }

  virtual bool TakeShortcut(tf::OpKernelContext* context) = 0;

 private:
  tf::Status stock_status_;
  std::unique_ptr<tf::OpKernel> stock_;
};

// One whose shortcut needs no attribute, and so is a plain function.
template <bool Shortcut(tf::OpKernelContext* context)>
class PlainOp : public ShortcutOp {
  using ShortcutOp::ShortcutOp;
  bool TakeShortcut(tf::OpKernelContext* context) override { return Shortcut(context); }
};

// One that slides a window over images.
class WindowOp : public ShortcutOp {
 public:
  using ShortcutOp::ShortcutOp;

 protected:
  Axis AxisOf(size_t axis, Index input, Index filter, Index dilation = 1) const {
    Index output = 0, before = 0, after = 0;
    if (padding_ == tf::EXPLICIT) before = paddings_[2 * axis], after = paddings_[2 * axis + 1];
    Require(tf::GetWindowedOutputSizeVerboseV2(input, filter, dilation, strides_[axis], padding_,
                                               &output, &before, &after));
    return {input, filter, output, strides_[axis], dilation, before, after};
  }

  static tf::TensorShape OutputShape(const Geometry& g) {
    return {g.batch, g.rows.output, g.columns.output, g.output_channels};
  }

  const std::vector<tf::int32> strides_ = AttributeOf<std::vector<tf::int32>>(def(), "strides");
  const tf::Padding padding_ = AttributeOf<tf::Padding>(def(), "padding");
  const std::vector<Index> paddings_ = AttributeOf<std::vector<Index>>(def(), "explicit_paddings");
};

inline void RequireImages(const tf::TensorShape& shape) {
  if (shape.dims() == 4) return;
  throw std::invalid_argument("Images need four axes: " + shape.DebugString());
}

inline Index WidthOf(const tf::Tensor& tensor) { return tensor.dim_size(tensor.dims() - 1); }

inline tf::TensorShape WithWidth(const tf::Tensor& tensor, Index width) {
  tf::TensorShape shape = tensor.shape();
  shape.set_dim(tensor.dims() - 1, width);
  return shape;
}

}  // namespace gradwire
