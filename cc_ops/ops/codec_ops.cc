// The two ops on either side of a bucket's collective.
#include <algorithm>
#include <limits>
#include <vector>

#include "kernels/bucket.h"
#include "kernels/dispatch.h"
#include "ops/op_support.h"
#include "ops/recycler.h"
#include "tensorflow/core/framework/op.h"
#include "tensorflow/core/framework/shape_inference.h"

namespace gradwire {
namespace {

using tf::shape_inference::InferenceContext;

// Compresses p = beta * residual + gamma * gradient for each gradient, and stages p - C(p) as the
// next residual. `residuals`, `momenta` and `streams` each have one entry for each gradient, or
// none (Source in kernels/codec.h). A uint8 payload is for gathering, and a floating-point one for
// summing (kernels/bucket.h).
REGISTER_OP("GradwireEncode")
    .Input("gradients: N * float")
    .Input("params: double")
    .Input("streams: int64")
    .Input("gamma: float")
    .Output("payload: wire")
    .Attr("N: int >= 1")
    .Attr("codec: string")
    .Attr("wire: {uint8, half, float}")
    .Attr("residuals: list(string) = []")
    .Attr("beta: float = 1.0")
    .Attr("momenta: list(string) = []")
    .Attr("momentum: float = 0.0")
    .SetIsStateful()
    .SetShapeFn([](InferenceContext* c) {
      c->set_output(0, c->Vector(InferenceContext::kUnknownDim));
      return tf::Status::OK();
    });

// Decodes `count` gathered payloads, or one summed one, into sum / divisor * factor. The results
// have the shapes of `like`, whose memory they reuse where nothing else needs it. If any rank
// overflowed, `finite` is false and every result is NaN.
REGISTER_OP("GradwireDecode")
    .Input("like: N * float")
    .Input("params: double")
    .Input("streams: int64")
    .Input("payloads: wire")
    .Input("factor: float")
    .Output("results: N * float")
    .Output("finite: bool")
    .Attr("N: int >= 1")
    .Attr("codec: string")
    .Attr("wire: {uint8, half, float}")
    .Attr("count: int >= 1 = 1")
    .Attr("divisor: float = 1.0")
    .SetIsStateful()
    .SetShapeFn(LikeInputsThenFlag);

// Both ops take the bucket's tensors first, then the codec's parameters, and then the streams.
class BucketOp : public CatchingOp {
 public:
  explicit BucketOp(tf::OpKernelConstruction* context) : CatchingOp(context) {
    OP_REQUIRES_OK(context, context->GetAttr("N", &tensors_));
    OP_REQUIRES_OK(context, context->GetAttr("codec", &codec_));
    OP_REQUIRES_OK(context, context->GetAttr("wire", &wire_));
    try {
      make_codec_ = ChooseInstructionSet().make_codec;
    } catch (const std::invalid_argument& error) {
      context->SetStatus(tf::errors::InvalidArgument(error.what()));
    }
  }

 protected:
  Bucket MakeBucket(tf::OpKernelContext* context) const {
    std::vector<size_t> sizes;
    for (int i = 0; i < tensors_; ++i) sizes.push_back(SizeOf(context->input(i)));
    const tf::Tensor& params = context->input(tensors_);
    const double* first = DataOf<double>(params);
    return {make_codec_, codec_, CodecParams(first, first + SizeOf(params)),
            wire_ == tf::DT_UINT8 ? Transport::kGathered : Transport::kSummed, sizes};
  }

  uint64_t Stream(tf::OpKernelContext* context, int tensor) const {
    const tf::Tensor& streams = context->input(tensors_ + 1);
    if (streams.NumElements() == 0) return 0;
    if (streams.NumElements() != tensors_)
      throw std::invalid_argument("each tensor needs a stream");
    return DataOf<uint64_t>(streams)[tensor];
  }

  int tensors_ = 0;
  tf::DataType wire_ = tf::DT_UINT8;

 private:
  std::string codec_;
  CodecFactory* make_codec_ = nullptr;
};

class EncodeOp : public BucketOp {
 public:
  explicit EncodeOp(tf::OpKernelConstruction* context) : BucketOp(context) {
    OP_REQUIRES_OK(context, context->GetAttr("beta", &beta_));
    OP_REQUIRES_OK(context, context->GetAttr("residuals", &residuals_));
    OP_REQUIRES_OK(context, context->GetAttr("momentum", &momentum_));
    OP_REQUIRES_OK(context, context->GetAttr("momenta", &momenta_));
    for (const size_t slots : {residuals_.size(), momenta_.size()}) {
      OP_REQUIRES(context, slots == 0 || static_cast<int>(slots) == tensors_,
                  tf::errors::InvalidArgument(slots, " slots for ", tensors_, " gradients"));
    }
  }

 protected:
  void Run(tf::OpKernelContext* context) override {
    const Bucket bucket = MakeBucket(context);
    const float gamma = ScalarInput<float>(context, "gamma");
    const SessionState state(context);
    std::vector<std::unique_lock<std::mutex>> locks;
    std::vector<Source> sources;
    for (int i = 0; i < tensors_; ++i) {
      const tf::Tensor& gradient = context->input(i);
      const size_t size = SizeOf(gradient);
      const auto carry = [&](const std::vector<std::string>& slots, float decay) -> Carried {
        if (slots.empty()) return {};
        Slot& slot = state[slots[static_cast<size_t>(i)]];
        locks.emplace_back(slot.mutex);
        return {slot.Current(size), slot.Stage(size, context->step_id()), decay};
      };
      sources.push_back({DataOf<float>(gradient), size, gamma, carry(residuals_, beta_),
                         carry(momenta_, momentum_), Stream(context, i)});
    }
    const tf::int64 width = tf::DataTypeSize(wire_);
    const tf::int64 room = (static_cast<tf::int64>(bucket.max_bytes()) + width - 1) / width;
    const tf::Tensor payload = recycler_.Allocate(wire_, {room});
    const size_t bytes = bucket.Encode(sources, IntraOpWorkers(context), DataOf<uint8_t>(payload));
    context->set_output(0, payload.Slice(0, static_cast<tf::int64>(bytes) / width));
  }

 private:
  float beta_ = 1;
  float momentum_ = 0;
  std::vector<std::string> residuals_;
  std::vector<std::string> momenta_;
  Recycler recycler_;
};

class DecodeOp : public BucketOp {
 public:
  explicit DecodeOp(tf::OpKernelConstruction* context) : BucketOp(context) {
    OP_REQUIRES_OK(context, context->GetAttr("count", &count_));
    OP_REQUIRES_OK(context, context->GetAttr("divisor", &divisor_));
  }

 protected:
  void Run(tf::OpKernelContext* context) override {
    const Bucket bucket = MakeBucket(context);
    const float factor = ScalarInput<float>(context, "factor");
    std::vector<Target> targets;
    for (int i = 0; i < tensors_; ++i) {
      tf::Tensor* result = nullptr;
      const tf::TensorShape& shape = context->input(i).shape();
      if (!context->forward_input_to_output_with_shape(i, i, shape, &result)) {
        context->set_output(i, recyclers_[static_cast<size_t>(i)].Allocate(tf::DT_FLOAT, shape));
        result = context->mutable_output(i);
      }
      targets.push_back(
          {DataOf<float>(*result), SizeOf(*result), divisor_, factor, Stream(context, i)});
    }
    const tf::Tensor& payloads = context->input(tensors_ + 2);
    const Reader bytes(DataOf<uint8_t>(payloads), payloads.tensor_data().size());
    const bool finite =
        bucket.Decode(bytes, static_cast<size_t>(count_), IntraOpWorkers(context), targets);
    for (const Target& target : targets) {
      if (!finite) std::fill_n(target.values, target.size, std::numeric_limits<float>::quiet_NaN());
    }
    tf::Tensor* flag = nullptr;
    OP_REQUIRES_OK(context, context->allocate_output(tensors_, tf::TensorShape(), &flag));
    flag->scalar<bool>()() = finite;
  }

 private:
  int count_ = 1;
  float divisor_ = 1;
  std::vector<Recycler> recyclers_{static_cast<size_t>(tensors_)};
};

REGISTER_KERNEL_BUILDER(Name("GradwireEncode").Device(tf::DEVICE_CPU), EncodeOp);
REGISTER_KERNEL_BUILDER(Name("GradwireDecode").Device(tf::DEVICE_CPU), DecodeOp);

}  // namespace
}  // namespace gradwire
