// Kernels for TensorFlow's convolution ops.
#include <cstring>
#include <mutex>

#include "fusion/routines.h"
#include "onednn/convolution.h"
#include "onednn/shortcut.h"

namespace gradwire {
namespace {

void ApplyElu(tf::OpKernelContext* context, float* values, Index count) {
  Share(context, count, 2, [values](Index begin, Index end) {
    fusion::Unary("Elu")({values + begin, {values + begin}, 0, end - begin, end - begin, {}});
  });
}

// All four ops take the input, then the filter, with its shape in place of the unknown one.
template <Unknown kUnknown, bool kIsBfloat16>
class ConvolutionOp : public WindowOp {
 public:
  explicit ConvolutionOp(tf::OpKernelConstruction* context) : WindowOp(context) {
    if (padding_ == tf::EXPLICIT) {
      OP_REQUIRES_OK(context, tf::CheckValidPadding(padding_, paddings_, 4, tf::FORMAT_NHWC));
    }
    Names fused;
    kind_.has_bias = context->GetAttr("fused_ops", &fused).ok();
    if (kind_.has_bias) kind_.activation = Fusions().at(fused);
  }

  static bool Accepts(const tf::AttrSlice& node) {
    const auto fused = AttributeOf<Names>(node, "fused_ops");
    if (fused == Names{"BiasAdd", "Elu"} && !HasAvx2()) return false;
    return IsSpatial(node, {"strides", "dilations"}) && (fused.empty() || Fusions().count(fused));
  }

 protected:
  bool TakeShortcut(tf::OpKernelContext* context) override {
    const tf::TensorShape input = ShapeOf(context->input(0), kUnknown == Unknown::kInput);
    const tf::TensorShape filter = ShapeOf(context->input(1), kUnknown == Unknown::kFilter);
    const Geometry geometry = GeometryOf(input, filter);
    const tf::TensorShape output = OutputShape(geometry);
    if (kUnknown != Unknown::kOutput) {
      const tf::TensorShape& given = context->input(2).shape();
      Require(given == output, "The gradient and the output differ in shape", given, output);
    } else if (kind_.has_bias) {
      const tf::TensorShape& bias = context->input(2).shape();
      Require(bias == tf::TensorShape{geometry.output_channels},
              "The bias does not suit the filter", bias, filter);
    }

    const std::array<tf::TensorShape, 3> shapes{output, input, filter};
    const tf::TensorShape& shape = shapes[static_cast<size_t>(kUnknown)];
    if (input.num_elements() == 0 || output.num_elements() == 0) {
      std::fill_n(Output(context, 0, shape), shape.num_elements(), 0.0f);
      return true;
    }
    if (!HasAvx2() && !kIsBfloat16 && HasStockKernel()) return false;
    IntraOpPool pool(context,
                     output.num_elements() / geometry.output_channels * filter.num_elements());
    const auto convolution = For(geometry, pool.get_num_threads());

    float* result = Output(context, 0, shape);
    const auto data = [&](Unknown tensor, int index) {
      return tensor == kUnknown ? result : DataOf<float>(context->input(index));
    };
    const ConvolutionTensors tensors{data(Unknown::kInput, 0), data(Unknown::kFilter, 1),
                                     data(Unknown::kOutput, 2),
                                     kind_.has_bias ? DataOf<float>(context->input(2)) : nullptr};
    tf::Tensor workspace;
    const auto bytes = static_cast<tf::int64>(convolution->workspace_bytes());
    Require(context->allocate_temp(tf::DT_UINT8, {bytes}, &workspace));
    convolution->Run(tensors, DataOf<char>(workspace), pool);
    if (kind_.activation == Activation::kElu) ApplyElu(context, result, shape.num_elements());
    return true;
  }

 private:
  static tf::TensorShape ShapeOf(const tf::Tensor& tensor, bool holds_a_shape) {
    tf::TensorShape shape = tensor.shape();
    if (holds_a_shape) {
      Require(
          tf::TensorShapeUtils::MakeShape(DataOf<tf::int32>(tensor), tensor.NumElements(), &shape));
    }
    return shape;
  }

  Geometry GeometryOf(const tf::TensorShape& input, const tf::TensorShape& filter) const {
    Require(input.dims() == 4 && filter.dims() == 4, "The input and the filter need four axes",
            input, filter);
    Require(input.dim_size(3) == filter.dim_size(2), "The input and the filter differ in depth",
            input, filter);
    Require(filter.dim_size(3) == 0 || filter.num_elements() > 0, "The filter is empty", input,
            filter);
    return {input.dim_size(0), input.dim_size(3), filter.dim_size(3),
            AxisOf(1, input.dim_size(1), filter.dim_size(0), dilations_[1]),
            AxisOf(2, input.dim_size(2), filter.dim_size(1), dilations_[2])};
  }

  // A node keeps its latest plan. oneDNN caches the machine code of earlier ones.
  std::shared_ptr<const Convolution> For(const Geometry& geometry, int threads) {
    const std::lock_guard<std::mutex> lock(mutex_);
    if (!latest_ || std::memcmp(&geometry, &geometry_, sizeof geometry) != 0) {
      latest_ = std::make_shared<Convolution>(kind_, geometry, threads);
      geometry_ = geometry;
    }
    return latest_;
  }

  ConvolutionKind kind_{kUnknown, kIsBfloat16, Chosen() >= Choice::kWinograd, false,
                        Activation::kNone};
  const std::vector<tf::int32> dilations_ = AttributeOf<std::vector<tf::int32>>(def(), "dilations");
  std::mutex mutex_;
  Geometry geometry_{};
  std::shared_ptr<const Convolution> latest_;
};

#define GRADWIRE_OFFER_BOTH(op, unknown)                            \
  GRADWIRE_OFFER(op, kFloat32Label, ConvolutionOp<unknown, false>); \
  GRADWIRE_OFFER(op, kBfloat16Label, ConvolutionOp<unknown, true>)

GRADWIRE_OFFER_BOTH("Conv2D", Unknown::kOutput);
GRADWIRE_OFFER_BOTH("_FusedConv2D", Unknown::kOutput);
GRADWIRE_OFFER_BOTH("Conv2DBackpropInput", Unknown::kInput);
GRADWIRE_OFFER_BOTH("Conv2DBackpropFilter", Unknown::kFilter);

}  // namespace
}  // namespace gradwire
