// The two ops on either side of a bucket's collective.
#include "ops/bucket_op.h"

namespace gradwire {
namespace {

// Compresses p = beta * residual + gamma * gradient for each gradient, and stages p - C(p) as the
// next residual. `residuals`, `momenta` and `streams` each have one entry for each gradient, or
// none (Source in kernels/codec.h). A uint8 payload is for gathering, and a floating-point one for
// summing (kernels/bucket.h). Unless it `stages`, the residuals are only read.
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
    .Attr("stages: bool = true")
    .SetIsStateful()
    .SetShapeFn(Vectors);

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

Transport TransportOf(tf::DataType wire) {
  return wire == tf::DT_UINT8 ? Transport::kGathered : Transport::kSummed;
}

class EncodeOp : public EncodingOp {
  using EncodingOp::EncodingOp;
  void Run(tf::OpKernelContext* context) override {
    const Bucket bucket(make_codec_, codec_, Params(context), TransportOf(output_type(0)),
                        Sizes(context));
    OutputPayload(context, false, bucket.max_bytes(), [&](const auto& sources, uint8_t* payload) {
      return bucket.Encode(sources, IntraOpWorkers(context), payload);
    });
  }
};

class DecodeOp : public DecodingOp {
  using DecodingOp::DecodingOp;

  bool Decode(tf::OpKernelContext* context, const std::vector<Target>& targets) override {
    const Bucket bucket(make_codec_, codec_, Params(context), TransportOf(input_type(tensors_ + 2)),
                        Sizes(context));
    return bucket.Decode(Arrived(context), count_, IntraOpWorkers(context), targets);
  }
};

REGISTER_KERNEL_BUILDER(Name("GradwireEncode").Device(tf::DEVICE_CPU), EncodeOp);
REGISTER_KERNEL_BUILDER(Name("GradwireDecode").Device(tf::DEVICE_CPU), DecodeOp);

}  // namespace
}  // namespace gradwire
