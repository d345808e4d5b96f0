// Ends a step the way that an exhausted input does, which every training loop treats as normal.
#include "ops/op_support.h"
#include "tensorflow/core/framework/common_shape_fns.h"
#include "tensorflow/core/framework/op.h"

namespace gradwire {
namespace {

// Raises OutOfRange if `stopped`, a count of ranks, is not zero.
REGISTER_OP("GradwireStopIf")
    .Input("stopped: int32")
    .SetIsStateful()
    .SetShapeFn(tf::shape_inference::NoOutputs);

class StopIfOp : public CatchingOp {
  using CatchingOp::CatchingOp;
  void Run(tf::OpKernelContext* context) override {
    const auto stopped = ScalarInput<tf::int32>(context, "stopped");
    if (stopped == 0) return;
    context->SetStatus(tf::errors::OutOfRange(
        stopped, " other rank(s) ran out of data or stopped training, so this one stops too."));
  }
};

REGISTER_KERNEL_BUILDER(Name("GradwireStopIf").Device(tf::DEVICE_CPU), StopIfOp);

}  // namespace
}  // namespace gradwire
