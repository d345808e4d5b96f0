// Ops that keep the ranks in step.
#include "ops/op_support.h"

namespace gradwire {
namespace {

// An identity that graph optimisers cannot see through. Horovod's ops are not marked stateful, so
// one whose input is constant on some rank could be folded or merged away on that rank alone.
REGISTER_OP("GradwireOpaque")
    .Input("value: T")
    .Output("same: T")
    .Attr("T: type")
    .SetIsStateful()
    .SetShapeFn(tf::shape_inference::UnchangedShape);

// If `stopped`, a count of ranks, is not zero, ends the step with OutOfRange. Every training loop
// takes that for the normal end of its input.
REGISTER_OP("GradwireStopIf")
    .Input("stopped: int32")
    .SetIsStateful()
    .SetShapeFn(tf::shape_inference::NoOutputs);

class OpaqueOp : public tf::OpKernel {
  using tf::OpKernel::OpKernel;
  void Compute(tf::OpKernelContext* context) override { context->set_output(0, context->input(0)); }
  bool IsExpensive() override { return false; }
};

class StopIfOp : public CatchingOp {
  using CatchingOp::CatchingOp;
  void Run(tf::OpKernelContext* context) override {
    const auto stopped = ScalarInput<tf::int32>(context, "stopped");
    if (stopped == 0) return;
    context->SetStatus(tf::errors::OutOfRange(
        stopped, " other rank(s) ran out of data or stopped training, so this one stops too."));
  }
};

REGISTER_KERNEL_BUILDER(Name("GradwireOpaque").Device(tf::DEVICE_CPU), OpaqueOp);
REGISTER_KERNEL_BUILDER(Name("GradwireStopIf").Device(tf::DEVICE_CPU), StopIfOp);

}  // namespace
}  // namespace gradwire
