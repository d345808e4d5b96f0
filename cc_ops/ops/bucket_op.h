// What the ops on either side of a bucket's collectives share.
#pragma once

#include <algorithm>
#include <limits>
#include <vector>

#include "kernels/bucket.h"
#include "kernels/dispatch.h"
#include "ops/op_support.h"
#include "ops/recycler.h"

namespace gradwire {

// Keeps the slots that it has handed out locked for as long as it lives.
class LockedSlots {
 public:
  explicit LockedSlots(tf::OpKernelContext* context) : state_(context) {}

  Slot& Lock(const Names& names, int tensor) {
    Slot& slot = state_[names.at(static_cast<size_t>(tensor))];
    locks_.emplace_back(slot.mutex);
    return slot;
  }

  // Null if there are no names.
  Slot* LockIfNamed(const Names& names, int tensor) {
    return names.empty() ? nullptr : &Lock(names, tensor);
  }

 private:
  const SessionState state_;
  std::vector<std::unique_lock<std::mutex>> locks_;
};

// An op of an exchange, which takes the bucket's tensors first.
class ExchangeOp : public CatchingOp {
 public:
  explicit ExchangeOp(tf::OpKernelConstruction* context) : CatchingOp(context) {
    try {
      instructions_ = ChooseInstructionSet();
    } catch (const std::invalid_argument& error) {
      context->SetStatus(tf::errors::InvalidArgument(error.what()));
    }
  }

 protected:
  InstructionSet instructions_{};
  // An attribute has the same meaning in every op that has it.
  const int tensors_ = AttributeOf<int>(def(), "N");
  const Names residuals_ = AttributeOf<Names>(def(), "residuals");
  const Names momenta_ = AttributeOf<Names>(def(), "momenta");
  const float beta_ = AttributeOf<float>(def(), "beta");
  const float momentum_ = AttributeOf<float>(def(), "momentum");
  const float divisor_ = AttributeOf<float>(def(), "divisor");
  const size_t count_ = static_cast<size_t>(AttributeOf<int>(def(), "count"));
};

// After the tensors it takes a codec's parameters, and then the streams.
class BucketOp : public ExchangeOp {
 public:
  using ExchangeOp::ExchangeOp;

 protected:
  std::vector<size_t> Sizes(tf::OpKernelContext* context) const {
    std::vector<size_t> sizes;
    for (int i = 0; i < tensors_; ++i) sizes.push_back(SizeOf(context->input(i)));
    return sizes;
  }

  // An op may take a second set of parameters and streams, `offset` places on.
  CodecParams Params(tf::OpKernelContext* context, int offset = 0) const {
    const tf::Tensor& params = context->input(tensors_ + offset);
    return CodecParams(DataOf<double>(params), DataOf<double>(params) + SizeOf(params));
  }

  uint64_t Stream(tf::OpKernelContext* context, int tensor, int offset = 0) const {
    const tf::Tensor& streams = context->input(tensors_ + offset + 1);
    if (streams.NumElements() == 0) return 0;
    if (streams.NumElements() != tensors_) {
      throw std::invalid_argument("each tensor needs a stream");
    }
    return DataOf<uint64_t>(streams)[tensor];
  }

  // The payloads that a collective has brought, which come after the streams.
  Reader Arrived(tf::OpKernelContext* context) const {
    const tf::Tensor& payloads = context->input(tensors_ + 2);
    return {DataOf<uint8_t>(payloads), payloads.tensor_data().size()};
  }

  const std::string codec_ = AttributeOf<std::string>(def(), "codec");
  CodecFactory* const make_codec_ = instructions_.make_codec;
};

class EncodingOp : public BucketOp {
 public:
  explicit EncodingOp(tf::OpKernelConstruction* context) : BucketOp(context) {
    for (const size_t slots : {residuals_.size(), momenta_.size()}) {
      OP_REQUIRES(context, slots == 0 || static_cast<int>(slots) == tensors_,
                  tf::errors::InvalidArgument(slots, " slots for ", tensors_, " gradients"));
    }
  }

 protected:
  // The first output is what encode(sources, payload) has put into `room_bytes`, with the slots
  // locked. `is_staged` if an earlier op has begun the step.
  template <typename Encode>
  void OutputPayload(tf::OpKernelContext* context, bool is_staged, size_t room_bytes,
                     Encode encode) {
    const float gamma = ScalarInput<float>(context, "gamma");
    LockedSlots locked(context);
    std::vector<Source> sources;
    for (int i = 0; i < tensors_; ++i) {
      const tf::Tensor& gradient = context->input(i);
      const size_t size = SizeOf(gradient);
      const auto carry = [&](const Names& slots, float decay) -> Carried {
        if (slots.empty()) return {};
        Slot& slot = locked.Lock(slots, i);
        if (!stages_) return {slot.Current(size), nullptr, decay};
        return {slot.Current(size),
                is_staged ? slot.Staged(size) : slot.Stage(size, context->step_id()), decay};
      };
      sources.push_back({DataOf<float>(gradient), size, gamma, carry(residuals_, beta_),
                         carry(momenta_, momentum_), Stream(context, i)});
    }
    const tf::int64 width = tf::DataTypeSize(output_type(0));
    const tf::int64 room = (static_cast<tf::int64>(room_bytes) + width - 1) / width;
    const tf::Tensor payload = recycler_.Allocate(output_type(0), {room});
    const size_t bytes = encode(sources, DataOf<uint8_t>(payload));
    context->set_output(0, payload.Slice(0, static_cast<tf::int64>(bytes) / width));
  }

 private:
  const bool stages_ = !tf::HasNodeAttr(def(), "stages") || AttributeOf<bool>(def(), "stages");
  Recycler recycler_;
};

// Its results reuse the memory of its first inputs where nothing else needs that.
class DecodingOp : public BucketOp {
 public:
  using BucketOp::BucketOp;

 protected:
  // Fills the targets, and returns whether they are finite.
  virtual bool Decode(tf::OpKernelContext* context, const std::vector<Target>& targets) = 0;

  void Run(tf::OpKernelContext* context) final {
    const float factor = ScalarInput<float>(context, "factor");
    std::vector<Target> targets;
    for (int i = 0; i < tensors_; ++i) {
      float* const result = recyclers_[static_cast<size_t>(i)].OutputLikeInput(context, i);
      targets.push_back({result, SizeOf(context->input(i)), divisor_, factor, Stream(context, i)});
    }
    const bool finite = Decode(context, targets);
    for (const Target& target : targets) {
      if (!finite) std::fill_n(target.values, target.size, std::numeric_limits<float>::quiet_NaN());
    }
    OutputFlag(context, finite);
  }

 private:
  std::vector<Recycler> recyclers_{static_cast<size_t>(tensors_)};
};

}  // namespace gradwire
