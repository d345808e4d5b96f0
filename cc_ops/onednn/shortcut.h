// A kernel for an op's common cases. The stock one takes the others, and reports all errors.
#pragma once

#include <map>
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

// What Grappler's remapper may fuse into a product or a convolution, apart from batch
// normalisation.
inline const std::map<Names, Activation>& Fusions() {
  static const auto* fusions =
      new std::map<Names, Activation>{{{"BiasAdd"}, Activation::kNone},
                                      {{"BiasAdd", "Relu"}, Activation::kRelu},
                                      {{"BiasAdd", "Relu6"}, Activation::kRelu6},
                                      {{"BiasAdd", "Elu"}, Activation::kElu}};
  return *fusions;
}

class IntraOpPool : public ThreadPool {
 public:
  // For work of so many multiplications. Waking a thread takes as long as a million.
  IntraOpPool(tf::OpKernelContext* context, Index products)
      : pool_(*context->device()->tensorflow_cpu_worker_threads()),
        threads_(static_cast<int>(std::min<Index>(pool_.num_threads, 1 + (products >> 21)))) {}

  int get_num_threads() const override { return threads_; }
  bool get_in_parallel() const override { return IsInside(); }
  uint64_t get_flags() const override { return 0; }
  void wait() override {}

  void parallel_for(int count, const std::function<void(int, int)>& task) override {
    const auto run_range = [&](tf::int64 begin, tf::int64 end) {
      const bool was_inside = std::exchange(IsInside(), true);
      for (tf::int64 part = begin; part < end; ++part) task(static_cast<int>(part), count);
      IsInside() = was_inside;
    };
    if (count == 1 || IsInside()) return run_range(0, count);
    pool_.workers->TransformRangeConcurrently(1, count, run_range);
  }

 private:
  static bool& IsInside() {
    static thread_local bool is_inside = false;
    return is_inside;
  }

  const tf::DeviceBase::CpuWorkerThreads& pool_;
  const int threads_;
};

}  // namespace gradwire
