// Ops on a rank's own state (kernels/state.h).
#include <algorithm>
#include <cstring>
#include <vector>

#include "kernels/mixing.h"
#include "ops/op_support.h"

namespace gradwire {
namespace {

using SlotLock = std::lock_guard<std::mutex>;

// A copy of a slot in the shape of `like`.
REGISTER_OP("GradwireRead")
    .Input("like: float")
    .Input("slot: string")
    .Output("value: float")
    .SetIsStateful()
    .SetShapeFn(tf::shape_inference::UnchangedShape);

// Offers a slot's next value, which GradwireCommit adopts or drops.
REGISTER_OP("GradwireStage")
    .Input("value: float")
    .Input("slot: string")
    .SetIsStateful()
    .SetShapeFn(tf::shape_inference::NoOutputs);

// How many steps each slot has committed. It stages one more. `streams` mixes each count with its
// salt, to choose that tensor's random numbers in that step.
REGISTER_OP("GradwireCount")
    .Output("counts: int64")
    .Output("streams: int64")
    .Attr("slots: list(string)")
    .Attr("salts: list(int)")
    .SetIsStateful()
    .SetShapeFn(Vectors);

// Ends an exchange. If all of `finite` are true, the slots adopt their staged values and `values`
// pass through uncopied. If not, the slots stay as they were and every floating-point result is
// NaN.
REGISTER_OP("GradwireCommit")
    .Input("values: T")
    .Input("finite: M * bool")
    .Output("results: T")
    .Output("all_finite: bool")
    .Attr("T: list(type) >= 0")
    .Attr("M: int >= 1")
    .Attr("slots: list(string)")
    .SetIsStateful()
    .SetShapeFn(LikeInputsThenFlag);

// A slot as a vector, for a checkpoint. It is empty, which stands for zeros, before the first use.
REGISTER_OP("GradwireExport")
    .Input("slot: string")
    .Output("value: float")
    .SetIsStateful()
    .SetShapeFn(tf::shape_inference::UnknownShape);

REGISTER_OP("GradwireImport")
    .Input("value: float")
    .Input("slot: string")
    .SetIsStateful()
    .SetShapeFn(tf::shape_inference::NoOutputs);

// An op on the one slot that its input names.
template <void Use(tf::OpKernelContext* context, Slot* slot)>
class SlotOp : public CatchingOp {
  using CatchingOp::CatchingOp;

  void Run(tf::OpKernelContext* context) override {
    const SessionState state(context);
    Slot& slot = state[ScalarInput<std::string>(context, "slot")];
    const SlotLock lock(slot.mutex);
    Use(context, &slot);
  }
};

void Read(tf::OpKernelContext* context, Slot* slot) {
  const tf::Tensor& like = context->input(0);
  std::copy_n(slot->Current(SizeOf(like)), SizeOf(like), Output(context, 0, like.shape()));
}

void Stage(tf::OpKernelContext* context, Slot* slot) {
  const tf::Tensor& value = context->input(0);
  std::copy_n(DataOf<float>(value), SizeOf(value), slot->Stage(SizeOf(value), context->step_id()));
}

void Export(tf::OpKernelContext* context, Slot* slot) {
  const size_t size = slot->value().size();
  std::copy_n(slot->value().data(), size, Output(context, 0, VectorOf(size)));
}

void Import(tf::OpKernelContext* context, Slot* slot) {
  slot->Assign(DataOf<float>(context->input(0)), SizeOf(context->input(0)));
}

class CountOp : public CatchingOp {
 public:
  explicit CountOp(tf::OpKernelConstruction* context) : CatchingOp(context) {
    OP_REQUIRES(context, slots_.size() == salts_.size(),
                tf::errors::InvalidArgument("each slot needs a salt"));
  }

 protected:
  void Run(tf::OpKernelContext* context) override {
    // A count is two digits in this base, as float32 holds whole numbers exactly up to it.
    constexpr uint64_t kBase = 1 << 24;
    uint64_t* const counts = Output<uint64_t>(context, 0, VectorOf(slots_.size()));
    uint64_t* const streams = Output<uint64_t>(context, 1, VectorOf(slots_.size()));
    const SessionState state(context);
    for (size_t i = 0; i < slots_.size(); ++i) {
      Slot& slot = state[slots_[i]];
      const SlotLock lock(slot.mutex);
      const float* digits = slot.Current(2);
      const auto count =
          static_cast<uint64_t>(digits[0]) + kBase * static_cast<uint64_t>(digits[1]);
      float* next = slot.Stage(2, context->step_id());
      next[0] = static_cast<float>((count + 1) % kBase);
      next[1] = static_cast<float>((count + 1) / kBase);
      counts[i] = count;
      streams[i] = Mix(Mix(static_cast<uint64_t>(salts_[i])) + count);
    }
  }

 private:
  const Names slots_ = AttributeOf<Names>(def(), "slots");
  const std::vector<tf::int64> salts_ = AttributeOf<std::vector<tf::int64>>(def(), "salts");
};

class CommitOp : public CatchingOp {
  using CatchingOp::CatchingOp;

  void Run(tf::OpKernelContext* context) override {
    const int values = num_outputs() - 1;
    bool finite = true;
    for (int i = values; i < num_inputs(); ++i) {
      const bool* flags = DataOf<bool>(context->input(i));
      finite &= std::all_of(flags, flags + SizeOf(context->input(i)), [](bool is) { return is; });
    }
    const SessionState state(context);
    for (const std::string& name : slots_) {
      Slot& slot = state[name];
      const SlotLock lock(slot.mutex);
      slot.Settle(finite);
    }
    for (int i = 0; i < values; ++i) {
      const tf::Tensor& value = context->input(i);
      if (finite || !tf::DataTypeIsFloating(value.dtype())) {
        context->set_output(i, value);
      } else {
        std::memset(Output<uint8_t>(context, i, value.shape()), kNanByte,
                    value.tensor_data().size());
      }
    }
    OutputFlag(context, finite);
  }

  const Names slots_ = AttributeOf<Names>(def(), "slots");
};

REGISTER_KERNEL_BUILDER(Name("GradwireRead").Device(tf::DEVICE_CPU), SlotOp<Read>);
REGISTER_KERNEL_BUILDER(Name("GradwireStage").Device(tf::DEVICE_CPU), SlotOp<Stage>);
REGISTER_KERNEL_BUILDER(Name("GradwireCount").Device(tf::DEVICE_CPU), CountOp);
REGISTER_KERNEL_BUILDER(Name("GradwireCommit").Device(tf::DEVICE_CPU), CommitOp);
REGISTER_KERNEL_BUILDER(Name("GradwireExport").Device(tf::DEVICE_CPU), SlotOp<Export>);
REGISTER_KERNEL_BUILDER(Name("GradwireImport").Device(tf::DEVICE_CPU), SlotOp<Import>);

}  // namespace
}  // namespace gradwire
