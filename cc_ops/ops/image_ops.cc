// The ops that turn a decoded crop into a training example, and a batch of those into floats.
#include "kernels/images.h"
#include "ops/op_support.h"

namespace gradwire {
namespace {

// Resizes `image`, [height, width, 1 or 3], to [size, size, channels], and mirrors it if `flip`.
// `tint` is [4, 3]: the rows of a matrix that each pixel is multiplied by, and then a row whose
// first value is added. It runs on one thread, since images are loaded side by side.
REGISTER_OP("GradwireResample")
    .Input("image: T")
    .Input("flip: bool")
    .Input("tint: float")
    .Output("resampled: T")
    .Attr("size: int >= 1")
    .Attr("T: {uint8, float}")
    .SetShapeFn(tf::shape_inference::UnknownShape);

// bytes * scale + offsets, whose three values repeat along the flattened tensor. TensorFlow's own
// cast takes five times as long, and its product and sum each as long again.
REGISTER_OP("GradwireScaleBytes")
    .Input("bytes: uint8")
    .Output("scaled: float")
    .Attr("scale: float")
    .Attr("offsets: list(float) >= 3")
    .SetShapeFn(tf::shape_inference::UnchangedShape);

class ScaleBytesOp : public CatchingOp {
  using CatchingOp::CatchingOp;

  void Run(tf::OpKernelContext* context) override {
    const tf::Tensor& bytes = context->input(0);
    ScaleBytes(DataOf<uint8_t>(bytes), SizeOf(bytes), scale_, offsets_.data(),
               Output(context, 0, bytes.shape()));
  }

  const float scale_ = AttributeOf<float>(def(), "scale");
  const std::vector<float> offsets_ = AttributeOf<std::vector<float>>(def(), "offsets");
};

template <typename T>
class ResampleOp : public CatchingOp {
  using CatchingOp::CatchingOp;

  void Run(tf::OpKernelContext* context) override {
    const tf::Tensor &image = context->input(0), &tint = context->input(2);
    const bool is_image = image.dims() == 3 && image.NumElements() > 0 &&
                          (image.dim_size(2) == 1 || image.dim_size(2) == 3);
    OP_REQUIRES(context, is_image && tint.NumElements() == 12,
                tf::errors::InvalidArgument(
                    "Expected an image of 1 or 3 channels and a 4x3 tint, got the shapes ",
                    image.shape().DebugString(), " and ", tint.shape().DebugString()));
    const auto side = [&](int axis) { return static_cast<size_t>(image.dim_size(axis)); };
    const float* values = tint.flat<float>().data();
    Resampling plan{side(0), side(1), side(2), static_cast<size_t>(size_), false, {}, values[9]};
    plan.flip = ScalarInput<bool>(context, "flip");
    for (size_t at = 0; at < 9; ++at) plan.mix[at / 3][at % 3] = values[at];

    Resample(plan, DataOf<T>(image), Output<T>(context, 0, {size_, size_, image.dim_size(2)}));
  }

  const tf::int64 size_ = AttributeOf<tf::int64>(def(), "size");
};

REGISTER_KERNEL_BUILDER(
    Name("GradwireResample").Device(tf::DEVICE_CPU).TypeConstraint<tf::uint8>("T"),
    ResampleOp<tf::uint8>);
REGISTER_KERNEL_BUILDER(Name("GradwireResample").Device(tf::DEVICE_CPU).TypeConstraint<float>("T"),
                        ResampleOp<float>);
REGISTER_KERNEL_BUILDER(Name("GradwireScaleBytes").Device(tf::DEVICE_CPU), ScaleBytesOp);

}  // namespace
}  // namespace gradwire
