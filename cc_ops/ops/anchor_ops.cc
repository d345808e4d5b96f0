// The op that ends an exchange of updates. docs/updates.md has the rule.
#include "ops/op_support.h"

namespace gradwire {
namespace {

// Turns the results of an exchange into this rank's next weights, and moves their anchors.
//
// An encoder that was given an anchor's slot as its residual has staged there what it left unsent.
// That result is the ranks' mean change, and `share` of the unsent part stays in the weights. Any
// other result is the ranks' mean weight, and becomes the anchor. Unless `finite`, the results pass
// through and no anchor moves.
REGISTER_OP("GradwireMoveAnchors")
    .Input("results: N * float")
    .Input("finite: bool")
    .Output("weights: N * float")
    .Output("moved: bool")
    .Attr("N: int >= 1")
    .Attr("anchors: list(string)")
    .Attr("share: float")
    .SetIsStateful()
    .SetShapeFn(LikeInputsThenFlag);

// Memory sets the pace, so the vectors that every processor has will do.
using Quad = float __attribute__((vector_size(16)));
constexpr size_t kLine = 16;

bool IsZeroLine(const float* values) {
  uint64_t bits = 0;
#pragma GCC unroll 8
  for (size_t i = 0; i < kLine; i += 2) bits |= LoadUnaligned<uint64_t>(values + i);
  return bits == 0;
}

// anchor += change, and then weights = anchor + share * unsent. `weights` may be `change`.
void MoveAnchor(const float* change, const float* unsent, float share, size_t size,
                const Workers& workers, float* anchor, float* weights) {
  workers.Split(size, [=](size_t, size_t begin, size_t end) {
    size_t line = begin;
    for (; line + kLine <= end; line += kLine) {
      // Most of a sparse change is zeros, and a line that is not written is not sent to memory.
      const bool moves = !IsZeroLine(change + line);
#pragma GCC unroll 4
      for (size_t i = line; i < line + kLine; i += 4) {
        Quad moved = LoadUnaligned<Quad>(anchor + i);
        if (moves) StoreUnaligned(anchor + i, moved += LoadUnaligned<Quad>(change + i));
        StoreUnaligned(weights + i, moved + share * LoadUnaligned<Quad>(unsent + i));
      }
    }
    for (size_t i = line; i < end; ++i) weights[i] = (anchor[i] += change[i]) + share * unsent[i];
  });
}

class MoveAnchorsOp : public CatchingOp {
 public:
  explicit MoveAnchorsOp(tf::OpKernelConstruction* context) : CatchingOp(context) {
    OP_REQUIRES(context, static_cast<int>(anchors_.size()) == num_inputs() - 1,
                tf::errors::InvalidArgument("each result needs an anchor"));
  }

 protected:
  void Run(tf::OpKernelContext* context) override {
    const bool finite = ScalarInput<bool>(context, "finite");
    const SessionState state(context);
    const int count = num_inputs() - 1;
    for (int i = 0; i < count; ++i) {
      const tf::Tensor& result = context->input(i);
      const float* const values = DataOf<float>(result);
      const size_t size = SizeOf(result);
      Slot& slot = state[anchors_[static_cast<size_t>(i)]];
      const std::lock_guard<std::mutex> lock(slot.mutex);
      const float* const unsent = slot.TakeStaged(size, context->step_id());
      if (!finite || !unsent) {
        if (finite) slot.Assign(values, size);
        context->set_output(i, result);
        continue;
      }
      float* const weights = Output(context, i, result.shape(), {i});
      MoveAnchor(values, unsent, share_, size, IntraOpWorkers(context), slot.Current(size),
                 weights);
    }
    context->set_output(count, context->input(count));
  }

 private:
  const Names anchors_ = AttributeOf<Names>(def(), "anchors");
  const float share_ = AttributeOf<float>(def(), "share");
};

REGISTER_KERNEL_BUILDER(Name("GradwireMoveAnchors").Device(tf::DEVICE_CPU), MoveAnchorsOp);

}  // namespace
}  // namespace gradwire
