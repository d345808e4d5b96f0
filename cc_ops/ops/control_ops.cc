// Ops that keep the ranks in step.
#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>

#include "ops/op_support.h"

// A loader calls it between examples. An exchange takes many short turns of several threads, each
// of which would else wait for the end of the loader's time slice. The loader then works for at
// least as long as it has waited, so a thread that computes takes no more than its fair half.
extern "C" __attribute__((visibility("default"))) void gradwire_give_way() {
  using Clock = std::chrono::steady_clock;
  thread_local Clock::time_point due;
  const Clock::time_point left = Clock::now();
  if (left < due) return;
  sched_yield();
  const Clock::time_point back = Clock::now();
  due = back + std::max<Clock::duration>(std::chrono::microseconds(250), back - left);
}

static void* (*python_state_of_thread)();
static useconds_t doze_microseconds;

// Returns a function for Open MPI to call in each turn of its waits. It lets a thread sleep for a
// moment, unless `python_state()` says that it is one of Python's, which only look and leave.
extern "C" __attribute__((visibility("default"))) auto gradwire_dozer(void* (*python_state)(),
                                                                      unsigned microseconds) {
  python_state_of_thread = python_state;
  doze_microseconds = microseconds;
  return +[] {
    if (!python_state_of_thread()) usleep(doze_microseconds);
    return 0;
  };
}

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

// One pass over the tensors, where IsFinite and All take two and a buffer.
REGISTER_OP("GradwireAllFinite")
    .Input("tensors: N * float")
    .Output("finite: bool")
    .Attr("N: int >= 1")
    .SetShapeFn(tf::shape_inference::ScalarShape);

// Calls gradwire_give_way.
REGISTER_OP("GradwireGiveWay").SetIsStateful().SetShapeFn(tf::shape_inference::NoOutputs);

class GiveWayOp : public tf::OpKernel {
  using tf::OpKernel::OpKernel;
  void Compute(tf::OpKernelContext*) override { gradwire_give_way(); }
  bool IsExpensive() override { return false; }
};

class OpaqueOp : public tf::OpKernel {
  using tf::OpKernel::OpKernel;
  void Compute(tf::OpKernelContext* context) override { context->set_output(0, context->input(0)); }
  bool IsExpensive() override { return false; }
};

class AllFiniteOp : public CatchingOp {
  using CatchingOp::CatchingOp;

  void Run(tf::OpKernelContext* context) override {
    bool finite = true;
    for (int i = 0; finite && i < num_inputs(); ++i) {
      const float* const values = DataOf<float>(context->input(i));
      finite = IntraOpWorkers(context).All(SizeOf(context->input(i)), [=](size_t from, size_t to) {
        return AreFinite(values + from, to - from);
      });
    }
    OutputFlag(context, finite);
  }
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

REGISTER_KERNEL_BUILDER(Name("GradwireAllFinite").Device(tf::DEVICE_CPU), AllFiniteOp);
REGISTER_KERNEL_BUILDER(Name("GradwireGiveWay").Device(tf::DEVICE_CPU), GiveWayOp);
REGISTER_KERNEL_BUILDER(Name("GradwireOpaque").Device(tf::DEVICE_CPU), OpaqueOp);
REGISTER_KERNEL_BUILDER(Name("GradwireStopIf").Device(tf::DEVICE_CPU), StopIfOp);

}  // namespace
}  // namespace gradwire
