// Batch normalisation in training, and its gradient, with the channels along the vector lanes.
#include <cmath>
#include <vector>

#include "onednn/shortcut.h"

namespace gradwire {
namespace {

using Floats = std::vector<float>;
using Sums = std::vector<double>;

class NormalizationOp : public ShortcutOp {
 public:
  using ShortcutOp::ShortcutOp;

  static bool Accepts(const tf::AttrSlice& node) {
    return AttributeOf<bool>(node, "is_training") &&
           AttributeOf<std::string>(node, "data_format") == "NHWC";
  }

 protected:
  // The pixels of all images, with a row of channels for each.
  struct Rows {
    tf::OpKernelContext* context;
    Index count, channels;

    // Calls visit(element, channel) for every element.
    template <typename Visit>
    void ForEach(const Visit& visit) const {
      Share(context, count, channels, [&](Index begin, Index end) { Walk(begin, end, visit); });
    }

    // Each channel's sum of term(element, channel). The threads do not change its order.
    template <typename Term>
    Sums Sum(const Term& term) const {
      constexpr Index kRows = 256;  // Few enough to add up in float.
      const Index stripes = (count + kRows - 1) / kRows;
      Floats parts(static_cast<size_t>(stripes * channels));
      Share(context, stripes, kRows * channels, [&](Index begin, Index end) {
        for (Index stripe = begin; stripe < end; ++stripe) {
          float* part = parts.data() + stripe * channels;
          Walk(stripe * kRows, std::min(count, (stripe + 1) * kRows),
               [=](Index at, Index c) { part[c] += term(at, c); });
        }
      });
      Sums sums(static_cast<size_t>(channels));
      for (size_t start = 0; start < parts.size(); start += sums.size()) {
        for (size_t c = 0; c < sums.size(); ++c) sums[c] += static_cast<double>(parts[start + c]);
      }
      return sums;
    }

    template <typename Visit>
    void Walk(Index begin, Index end, const Visit visit) const {
      for (Index row = begin, width = channels; row < end; ++row) {
#pragma GCC ivdep
        for (Index c = 0; c < width; ++c) visit(row * width + c, c);
      }
    }

    const float* Vector(int input) const {
      const tf::TensorShape &shape = context->input(input).shape(), wanted{channels};
      Require(shape == wanted, "A vector does not match the channels", shape, wanted);
      return DataOf<float>(context->input(input));
    }
  };

  static Rows RowsOf(tf::OpKernelContext* context) {
    const tf::TensorShape& shape = context->input(0).shape();
    RequireImages(shape);
    return {context, shape.dim_size(0) * shape.dim_size(1) * shape.dim_size(2), shape.dim_size(3)};
  }

  float InverseDeviation(float variance) const { return 1 / std::sqrt(variance + epsilon_); }

 private:
  const float epsilon_ = AttributeOf<float>(def(), "epsilon");
};

class BatchNormOp : public NormalizationOp {
  using NormalizationOp::NormalizationOp;

  bool TakeShortcut(tf::OpKernelContext* context) override {
    const Rows rows = RowsOf(context);
    if (rows.channels == 1) return false;
    const float *x = DataOf<float>(context->input(0)), *scale = rows.Vector(1),
                *offset = rows.Vector(2);
    const tf::TensorShape vector{rows.channels};
    float *seen_mean = Output(context, 1, vector), *seen_variance = Output(context, 2, vector);
    float *mean = Output(context, 3, vector), *variance = Output(context, 4, vector);
    *Output(context, 5, {}) = 0;
    const auto count = static_cast<double>(rows.count);
    const Sums sums = rows.Sum([=](Index at, Index) { return x[at]; });
    for (size_t c = 0; c < sums.size(); ++c) {
      seen_mean[c] = mean[c] = static_cast<float>(sums[c] / count);
    }
    const Sums squares =
        rows.Sum([=](Index at, Index c) { return (x[at] - mean[c]) * (x[at] - mean[c]); });
    Floats factors(sums.size());
    for (size_t c = 0; c < sums.size(); ++c) {
      variance[c] = static_cast<float>(squares[c] / count);
      seen_variance[c] = static_cast<float>(squares[c] / (count > 1 ? count - 1 : count));
      factors[c] = scale[c] * InverseDeviation(variance[c]);
    }
    float *y = Output(context, 0, context->input(0).shape()), *factor = factors.data();
    rows.ForEach([=](Index at, Index c) { y[at] = (x[at] - mean[c]) * factor[c] + offset[c]; });
    return true;
  }
};

class BatchNormGradOp : public NormalizationOp {
  using NormalizationOp::NormalizationOp;

  bool TakeShortcut(tf::OpKernelContext* context) override {
    const Rows rows = RowsOf(context);
    const tf::TensorShape &shape = context->input(0).shape(), &other = context->input(1).shape();
    Require(shape == other, "The gradient and the features differ in shape", shape, other);
    const float *dy = DataOf<float>(context->input(0)), *x = DataOf<float>(context->input(1));
    const float *scale = rows.Vector(2), *mean = rows.Vector(3), *variance = rows.Vector(4);
    float *of_scale = Output(context, 1, {rows.channels}),
          *of_offset = Output(context, 2, {rows.channels});
    *Output(context, 3, {}) = *Output(context, 4, {}) = 0;
    const Sums sums = rows.Sum([=](Index at, Index) { return dy[at]; });
    const Sums products = rows.Sum([=](Index at, Index c) { return dy[at] * (x[at] - mean[c]); });
    Floats room(3 * sums.size());
    float *factor = room.data(), *level = factor + rows.channels, *slope = level + rows.channels;
    const auto count = static_cast<float>(rows.count);
    for (size_t c = 0; c < sums.size(); ++c) {
      const float inverse = InverseDeviation(variance[c]);
      of_offset[c] = static_cast<float>(sums[c]);
      of_scale[c] = count > 0 ? static_cast<float>(products[c]) * inverse : 0;
      factor[c] = scale[c] * inverse;
      level[c] = of_offset[c] / count;
      slope[c] = of_scale[c] * inverse / count;
    }
    float* dx = Output(context, 0, shape, {0});
    rows.ForEach([=](Index at, Index c) {
      dx[at] = factor[c] * (dy[at] - level[c] - slope[c] * (x[at] - mean[c]));
    });
    return true;
  }
};

GRADWIRE_OFFER("FusedBatchNormV3", kFloat32Label, BatchNormOp);
GRADWIRE_OFFER("FusedBatchNormGradV3", kFloat32Label, BatchNormGradOp);

}  // namespace
}  // namespace gradwire
