// Kernels for the pooling ops whose stock ones use no vector instructions.
#include <cmath>
#include <vector>

#include "onednn/convolution.h"
#include "onednn/shortcut.h"

namespace gradwire {
namespace {

class PoolingOp : public WindowOp {
 public:
  using WindowOp::WindowOp;

 protected:
  struct Range {
    Index begin, end;
  };

  // The part of an output's window that is inside the image.
  static Range WindowOf(const Axis& axis, Index output) {
    const Index begin = output * axis.stride - axis.before;
    return {std::max<Index>(begin, 0), std::min<Index>(begin + axis.filter, axis.input)};
  }

  Geometry GeometryOf(const tf::TensorShape& input) const {
    RequireImages(input);
    return {input.dim_size(0), input.dim_size(3), input.dim_size(3),
            AxisOf(1, input.dim_size(1), window_[1]), AxisOf(2, input.dim_size(2), window_[2])};
  }

 private:
  const std::vector<tf::int32> window_ = AttributeOf<std::vector<tf::int32>>(def(), "ksize");
};

// The first of a window's largest values gets its gradient. As in the stock kernel, a NaN counts
// as the largest in the first pixel, and not at all in another.
class MaxPoolGradOp : public PoolingOp {
 public:
  using PoolingOp::PoolingOp;
  static bool Accepts(const tf::AttrSlice& node) { return IsSpatial(node, {"ksize", "strides"}); }

 protected:
  bool TakeShortcut(tf::OpKernelContext* context) override {
    const tf::Tensor &input = context->input(0), &gradient = context->input(2);
    const Geometry g = GeometryOf(input.shape());
    Require(gradient.shape() == OutputShape(g), "The gradient and the output differ in shape",
            gradient.shape(), OutputShape(g));
    if (g.input_channels < 4) return false;
    float* result = Output(context, 0, input.shape());
    const Index size = g.rows.input * g.columns.input * g.input_channels;
    const Index pooled = g.rows.output * g.columns.output * g.input_channels;
    Share(context, g.batch, size, [&](Index begin, Index end) {
      for (Index image = begin; image < end; ++image) {
        float* to = result + image * size;
        std::fill_n(to, size, 0.0f);
        Route(g, DataOf<float>(input) + image * size, DataOf<float>(gradient) + image * pooled, to);
      }
    });
    return true;
  }

 private:
  static void Route(const Geometry& g, const float* image, const float* gradient, float* result) {
    const Index channels = g.input_channels;
    std::vector<float> room(2 * static_cast<size_t>(channels));
    float *largest = room.data(), *left = largest + channels;
    for (Index row = 0; row < g.rows.output; ++row) {
      for (Index column = 0; column < g.columns.output; ++column, gradient += channels) {
        const Range rows = WindowOf(g.rows, row), columns = WindowOf(g.columns, column);
        const auto for_pixels = [&](const auto& visit) {
          for (Index y = rows.begin; y < rows.end; ++y) {
            for (Index x = columns.begin; x < columns.end; ++x) {
              const Index at = (y * g.columns.input + x) * channels;
#pragma GCC ivdep
              for (Index c = 0; c < channels; ++c) visit(at + c, c);
            }
          }
        };
        const Index first = rows.begin * g.columns.input + columns.begin;
        std::copy_n(image + first * channels, channels, largest);
        std::copy_n(gradient, channels, left);
        for_pixels([=](Index at, Index c) {
          largest[c] = image[at] > largest[c] ? image[at] : largest[c];
        });
        for_pixels([=](Index at, Index c) {
          const bool is_less = (image[at] != largest[c]) & !std::isnan(largest[c]);
          const float share = left[c];
          result[at] += is_less ? 0.0f : share;
          left[c] = is_less ? share : 0.0f;
        });
      }
    }
  }
};

// At stride 1 a row is summed whole, which is fast however few channels there are.
class AvgPoolOp : public PoolingOp {
 public:
  using PoolingOp::PoolingOp;
  static bool Accepts(const tf::AttrSlice& node) {
    return IsSpatial(node, {"ksize", "strides"}) &&
           AttributeOf<std::vector<tf::int32>>(node, "strides") == std::vector<tf::int32>(4, 1);
  }

 protected:
  bool TakeShortcut(tf::OpKernelContext* context) override {
    const tf::Tensor& input = context->input(0);
    const Geometry g = GeometryOf(input.shape());
    float* result = Output(context, 0, OutputShape(g));
    const Index size = g.rows.input * g.columns.input * g.input_channels;
    const Index width = g.columns.output * g.input_channels;
    const Index cycles = width * g.rows.filter * g.columns.filter / 4;
    Share(context, g.batch * g.rows.output, cycles, [&](Index begin, Index end) {
      for (Index row = begin; row < end; ++row) {
        Average(g, DataOf<float>(input) + row / g.rows.output * size,
                WindowOf(g.rows, row % g.rows.output), result + row * width);
      }
    });
    return true;
  }

 private:
  static void Average(const Geometry& g, const float* image, Range rows, float* to) {
    const Index channels = g.input_channels;
    std::fill_n(to, g.columns.output * channels, 0.0f);
    for (Index y = rows.begin; y < rows.end; ++y) {
      for (Index shift = -g.columns.before; shift < g.columns.filter - g.columns.before; ++shift) {
        const Index offset = (y * g.columns.input + shift) * channels;
        const Index end = std::min<Index>(g.columns.output, g.columns.input - shift) * channels;
#pragma GCC ivdep
        for (Index i = std::max<Index>(0, -shift) * channels; i < end; ++i) {
          to[i] += image[offset + i];
        }
      }
    }
    for (Index column = 0; column < g.columns.output; ++column) {
      const Range columns = WindowOf(g.columns, column);
      const auto count =
          static_cast<float>((rows.end - rows.begin) * (columns.end - columns.begin));
      for (Index c = 0; c < channels; ++c) to[column * channels + c] /= count;
    }
  }
};

GRADWIRE_OFFER("MaxPoolGrad", kFloat32Label, MaxPoolGradOp);
GRADWIRE_OFFER("AvgPool", kFloat32Label, AvgPoolOp);

}  // namespace
}  // namespace gradwire
