// A kernel for an op's common cases. The stock one takes the others, and reports all errors.
#pragma once

#include <memory>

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

inline Index WidthOf(const tf::Tensor& tensor) { return tensor.dim_size(tensor.dims() - 1); }

inline tf::TensorShape WithWidth(const tf::Tensor& tensor, Index width) {
  tf::TensorShape shape = tensor.shape();
  shape.set_dim(tensor.dims() - 1, width);
  return shape;
}

}  // namespace gradwire
