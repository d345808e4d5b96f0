// The three ops around the alltoall communicator's two collectives (kernels/slices.h). Inputs and
// attributes that GradwireEncode or GradwireDecode has too mean the same here.
#include <limits>
#include <vector>

#include "kernels/slices.h"
#include "ops/bucket_op.h"

namespace gradwire {
namespace {

#define GRADWIRE_SLICING               \
  Attr("N: int >= 1")                  \
      .Attr("codec: string")           \
      .Attr("ranks: int >= 1")         \
      .Attr("first_owners: list(int)") \
      .SetIsStateful()

#define GRADWIRE_FEEDBACK                   \
  Attr("rank: int >= 0")                    \
      .Attr("residuals: list(string) = []") \
      .Attr("beta: float = 1.0")            \
      .Attr("momenta: list(string) = []")   \
      .Attr("momentum: float = 0.0")

// Compresses the slices of all other ranks. `shares` has each rank's bytes, and 0 for this one.
REGISTER_OP("GradwireEncodeSlices")
    .Input("gradients: N * float")
    .Input("params: double")
    .Input("streams: int64")
    .Input("gamma: float")
    .Output("payloads: uint8")
    .Output("shares: int32")
    .GRADWIRE_SLICING.GRADWIRE_FEEDBACK.SetShapeFn(Vectors);

// Compresses the sum of this rank's slices, and completes the state that the op above has staged.
REGISTER_OP("GradwireReduceSlices")
    .Input("gradients: N * float")
    .Input("params: double")
    .Input("streams: int64")
    .Input("payloads: uint8")
    .Input("gamma: float")
    .Output("payload: uint8")
    .GRADWIRE_SLICING.GRADWIRE_FEEDBACK.SetShapeFn(Vectors);

// Joins all ranks' reduced slices.
REGISTER_OP("GradwireDecodeSlices")
    .Input("like: N * float")
    .Input("params: double")
    .Input("streams: int64")
    .Input("payloads: uint8")
    .Input("factor: float")
    .Output("results: N * float")
    .Output("finite: bool")
    .Attr("divisor: float = 1.0")
    .GRADWIRE_SLICING.SetShapeFn(LikeInputsThenFlag);

template <typename Base>
class Slicing : public Base {
 public:
  explicit Slicing(tf::OpKernelConstruction* context) : Base(context) {
    OP_REQUIRES(context, static_cast<int>(first_owners_.size()) == this->tensors_ && rank_ < ranks_,
                tf::errors::InvalidArgument("each tensor needs an owner, and the rank a place"));
  }

 protected:
  Slices MakeSlices(tf::OpKernelContext* context) const {
    const std::vector<size_t> first_owners(first_owners_.begin(), first_owners_.end());
    return {this->make_codec_,    this->codec_, this->Params(context),
            this->Sizes(context), first_owners, ranks_};
  }

  const std::vector<int> first_owners_ = AttributeOf<std::vector<int>>(this->def(), "first_owners");
  const size_t ranks_ = static_cast<size_t>(AttributeOf<int>(this->def(), "ranks"));
  // Decoding has none.
  const size_t rank_ = static_cast<size_t>(AttributeOf<int>(this->def(), "rank"));
};

class EncodeSlicesOp : public Slicing<EncodingOp> {
  using Slicing::Slicing;
  void Run(tf::OpKernelContext* context) override {
    const Slices slices = MakeSlices(context);
    size_t room = 0;
    for (size_t owner = 0; owner < ranks_; ++owner) {
      if (owner != rank_) room += slices.max_bytes(owner);
    }
    if (room > static_cast<size_t>(std::numeric_limits<tf::int32>::max())) {
      throw std::invalid_argument("a payload exceeds the limit of 2 GiB");
    }
    tf::int32* const shares = Output<tf::int32>(context, 1, VectorOf(ranks_));
    OutputPayload(context, false, room, [&](const auto& sources, uint8_t* payloads) {
      const IntraOpWorkers workers(context);
      size_t written = 0;
      for (size_t owner = 0; owner < ranks_; ++owner) {
        const size_t share =
            owner == rank_ ? 0 : slices.EncodeFor(owner, sources, workers, payloads + written);
        shares[owner] = static_cast<tf::int32>(share);
        written += share;
      }
      return written;
    });
  }
};

class ReduceSlicesOp : public Slicing<EncodingOp> {
  using Slicing::Slicing;
  void Run(tf::OpKernelContext* context) override {
    const Slices slices = MakeSlices(context);
    OutputPayload(context, true, slices.max_bytes(rank_), [&](const auto& sources, uint8_t* to) {
      return slices.Reduce(rank_, sources, Arrived(context), IntraOpWorkers(context), to);
    });
  }
};

class DecodeSlicesOp : public Slicing<DecodingOp> {
  using Slicing::Slicing;
  bool Decode(tf::OpKernelContext* context, const std::vector<Target>& targets) override {
    return MakeSlices(context).Decode(Arrived(context), IntraOpWorkers(context), targets);
  }
};

REGISTER_KERNEL_BUILDER(Name("GradwireEncodeSlices").Device(tf::DEVICE_CPU), EncodeSlicesOp);
REGISTER_KERNEL_BUILDER(Name("GradwireReduceSlices").Device(tf::DEVICE_CPU), ReduceSlicesOp);
REGISTER_KERNEL_BUILDER(Name("GradwireDecodeSlices").Device(tf::DEVICE_CPU), DecodeSlicesOp);

}  // namespace
}  // namespace gradwire
