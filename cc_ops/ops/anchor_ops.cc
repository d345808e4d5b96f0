// The ops around an exchange of updates. docs/updates.md has the rule.
#include <cmath>

#include "ops/bucket_op.h"

namespace gradwire {
namespace {

// Makes the weights their own anchors, and adds their bits up. It only waits for `after`.
REGISTER_OP("GradwireStartAnchors")
    .Input("weights: N * float")
    .Input("after: bool")
    .Output("checksum: int64")
    .Attr("N: int >= 1")
    .Attr("anchors: list(string)")
    .SetIsStateful()
    .SetShapeFn(Vectors);

// Turns the results of an exchange into this rank's next weights, and moves their anchors.
//
// An encoder that was given an anchor's slot as its residual has staged there what it left unsent,
// times `scale`. That result is the ranks' mean change, and `share` of the staged part stays in the
// weights. Any other result is the ranks' mean weight, and becomes the anchor. Unless `finite`, the
// results pass through and no anchor moves.
// Each correction that has a name grows by its gain times what the results add to the weights.
REGISTER_OP("GradwireMoveAnchors")
    .Input("results: N * float")
    .Input("weights: N * float")
    .Input("finite: bool")
    .Input("gains: float")
    .Output("moved: N * float")
    .Output("is_finite: bool")
    .Attr("N: int >= 1")
    .Attr("anchors: list(string)")
    .Attr("corrections: list(string)")
    .Attr("scale: float")
    .Attr("share: float")
    .SetIsStateful()
    .SetShapeFn(LikeInputsThenFlag);

// Ends a bucket's delayed exchange, and touches only the elements that its payloads have.
//
// The anchors gain what this rank has just `sent`, over `scale`. If an earlier exchange
// `has_arrived`, they also gain its result, as GradwireDecode would give it, less this rank's `own`
// part over `scale`. So do the weights, and by their gains the corrections. Weights that do not
// keep what is unsent become their anchors. After an overflow they are NaN, and `finite` is false.
REGISTER_OP("GradwireArrive")
    .Input("weights: N * float")
    .Input("params: double")
    .Input("streams: int64")
    .Input("payloads: uint8")
    .Input("factor: float")
    .Input("own: uint8")
    .Input("has_arrived: bool")
    .Input("sent_params: double")
    .Input("sent_streams: int64")
    .Input("sent: uint8")
    .Input("gains: float")
    .Output("moved: N * float")
    .Output("finite: bool")
    .Attr("N: int >= 1")
    .Attr("codec: string")
    .Attr("count: int >= 1")
    .Attr("divisor: float")
    .Attr("anchors: list(string)")
    .Attr("corrections: list(string)")
    .Attr("scale: float")
    .Attr("keeps_unsent: bool")
    .SetIsStateful()
    .SetShapeFn(LikeInputsThenFlag);

// Subtracts its correction from each gradient, and notes a sample of both inputs in its gauge.
REGISTER_OP("GradwireCorrect")
    .Input("gradients: N * float")
    .Input("weights: N * float")
    .Output("corrected: N * float")
    .Attr("N: int >= 1")
    .Attr("corrections: list(string)")
    .Attr("gauges: list(string)")
    .SetIsStateful()
    .SetShapeFn([](tf::shape_inference::InferenceContext* context) {
      for (int i = 0; i < context->num_outputs(); ++i) context->set_output(i, context->input(i));
      return tf::Status::OK();
    });

// After the optimizer: for each weight, the size of its gradient over that of its step.
REGISTER_OP("GradwireGauge")
    .Input("weights: N * float")
    .Input("is_applied: bool")
    .Output("ratios: float")
    .Attr("N: int >= 1")
    .Attr("gauges: list(string)")
    .SetIsStateful()
    .SetShapeFn(Vectors);

// Memory sets the pace, so the vectors that every processor has will do.
using Quad = float __attribute__((vector_size(16)));
constexpr size_t kLine = 16;

bool IsZeroLine(const float* values) {
  uint64_t bits = 0;
#pragma GCC unroll 8
  for (size_t i = 0; i < kLine; i += 2) bits |= LoadUnaligned<uint64_t>(values + i);
  return bits == 0;
}

struct Move {
  const float *result, *weights, *unsent;
  float *anchor, *correction, *moved;
  float unscale, share, gain;

  // For elements that the exchange has not touched, and whose anchor so stays.
  template <typename T>
  void Keep(size_t i) const {
    StoreUnaligned(moved + i, LoadUnaligned<T>(anchor + i) + share * LoadUnaligned<T>(unsent + i));
  }

  template <typename T>
  void Apply(size_t i) const {
    const auto at = [i](const float* values) { return LoadUnaligned<T>(values + i); };
    const T with_own = at(weights) - unscale * at(unsent);
    const T next = at(anchor) + at(result);
    if (correction) StoreUnaligned(correction + i, at(correction) + gain * (next - with_own));
    StoreUnaligned(anchor + i, next);
    Keep<T>(i);
  }

  void Run(size_t begin, size_t end) const {
    size_t line = begin;
    for (; line + kLine <= end; line += kLine) {
      // Most of a sparse change is zeros, and a line that is not written is not sent to memory.
      const bool is_kept = IsZeroLine(result + line);
#pragma GCC unroll 4
      for (size_t i = line; i < line + kLine; i += 4) is_kept ? Keep<Quad>(i) : Apply<Quad>(i);
    }
    for (size_t i = line; i < end; ++i) Apply<float>(i);
  }
};

// An op with a slot or two for each of its tensors.
class PerWeightOp : public CatchingOp {
 public:
  using CatchingOp::CatchingOp;

 protected:
  // The values of the input `offset` places on, which must be as many as those of input `i`.
  static const float* Matching(tf::OpKernelContext* context, int i, int offset) {
    if (SizeOf(context->input(i + offset)) != SizeOf(context->input(i))) {
      throw std::invalid_argument("the tensors of one weight differ in size");
    }
    return DataOf<float>(context->input(i + offset));
  }

  const int count_ = AttributeOf<int>(def(), "N");
  const Names anchors_ = AttributeOf<Names>(def(), "anchors");
  const Names corrections_ = AttributeOf<Names>(def(), "corrections");
  const Names gauges_ = AttributeOf<Names>(def(), "gauges");
};

class StartAnchorsOp : public PerWeightOp {
  using PerWeightOp::PerWeightOp;

  void Run(tf::OpKernelContext* context) override {
    uint64_t sum = 0;
    for (int i = 0; i < count_; ++i) {
      const size_t size = SizeOf(context->input(i));
      const float* const weights = Matching(context, i, 0);
      for (size_t at = 0; at < size; ++at) sum += LoadUnaligned<uint32_t>(weights + at);
      LockedSlots locked(context);
      if (Slot* const anchor = locked.LockIfNamed(anchors_, i)) anchor->Assign(weights, size);
    }
    *Output<uint64_t>(context, 0, VectorOf(1)) = sum;
  }
};

class MoveAnchorsOp : public PerWeightOp {
  using PerWeightOp::PerWeightOp;

  void Run(tf::OpKernelContext* context) override {
    const bool finite = ScalarInput<bool>(context, "finite");
    const tf::Tensor& gains = context->input(num_inputs() - 1);
    if (gains.NumElements() != count_) throw std::invalid_argument("each result needs a gain");
    for (int i = 0; i < count_; ++i) {
      const tf::Tensor& result = context->input(i);
      const size_t size = SizeOf(result);
      LockedSlots locked(context);
      Slot& anchor = locked.Lock(anchors_, i);
      const float* const unsent = anchor.TakeStaged(size, context->step_id());
      if (!finite || !unsent) {
        if (finite) anchor.Assign(DataOf<float>(result), size);
        context->set_output(i, result);
        continue;
      }
      const bool is_corrected = !corrections_.at(static_cast<size_t>(i)).empty();
      const Move move{DataOf<float>(result),
                      Matching(context, i, count_),
                      unsent,
                      anchor.Current(size),
                      is_corrected ? locked.Lock(corrections_, i).Current(size) : nullptr,
                      Output(context, i, result.shape(), {i}),
                      1 / scale_,
                      share_,
                      DataOf<float>(gains)[i]};
      IntraOpWorkers(context).Split(
          size, [&](size_t, size_t begin, size_t end) { move.Run(begin, end); });
    }
    OutputFlag(context, finite);
  }

  const float scale_ = AttributeOf<float>(def(), "scale");
  const float share_ = AttributeOf<float>(def(), "share");
};

// The tensors of some payloads. A sparse codec leaves their memory untouched, which is then free.
class Decoded {
 public:
  Decoded(const Bucket& bucket, Reader payloads, size_t count, const Workers& workers,
          std::vector<Target> targets)
      : values_(targets.size()), entries_(targets.size()) {
    for (size_t i = 0; i < targets.size(); ++i) {
      values_[i].Resize(targets[i].size);
      targets[i].values = values_[i].data();
      targets[i].entries = &entries_[i];
    }
    finite_ = bucket.Decode(payloads, count, workers, targets);
  }

  bool finite() const { return finite_; }

  void AddTo(float* sums, size_t tensor, float times) const {
    const Entries& entries = entries_[tensor];
    const Buffer<float>& values = values_[tensor];
    if (entries.are_given) {
      for (size_t i = 0; i < entries.values.size(); ++i) {
        sums[entries.indices[i]] += times * entries.values[i];
      }
      return;
    }
    size_t i = 0;
    for (; i + 4 <= values.size(); i += 4) {
      const Quad added = times * LoadUnaligned<Quad>(values.data() + i);
      StoreUnaligned(sums + i, LoadUnaligned<Quad>(sums + i) + added);
    }
    for (; i < values.size(); ++i) sums[i] += times * values[i];
  }

 private:
  std::vector<Buffer<float>> values_;
  std::vector<Entries> entries_;
  bool finite_;
};

class ArriveOp : public BucketOp {
  using BucketOp::BucketOp;

  // Counted from the parameters.
  enum Input { kEarlier = 0, kPayloads = 2, kOwn = 4, kLatest = 6, kSent = 8, kGains = 9 };

  Decoded Decode(tf::OpKernelContext* context, Input encoding, Input payloads, size_t count,
                 float divisor, float factor) const {
    const std::vector<size_t> sizes = Sizes(context);
    std::vector<Target> targets;
    for (int i = 0; i < tensors_; ++i) {
      const size_t size = sizes[static_cast<size_t>(i)];
      targets.push_back({nullptr, size, divisor, factor, Stream(context, i, encoding)});
    }
    const Bucket bucket(make_codec_, codec_, Params(context, encoding), Transport::kGathered,
                        sizes);
    const tf::Tensor& bytes = context->input(tensors_ + payloads);
    return {
        bucket, {DataOf<uint8_t>(bytes), SizeOf(bytes)}, count, IntraOpWorkers(context), targets};
  }

  void Run(tf::OpKernelContext* context) override {
    const tf::Tensor& gains = context->input(tensors_ + kGains);
    if (gains.NumElements() != tensors_) throw std::invalid_argument("each weight needs a gain");
    const Decoded sent = Decode(context, kLatest, kSent, 1, scale_, 1);
    std::vector<Decoded> arrived;
    if (ScalarInput<bool>(context, "has_arrived")) {
      const float factor = ScalarInput<float>(context, "factor");
      arrived.push_back(Decode(context, kEarlier, kOwn, 1, scale_, -1));
      arrived.push_back(Decode(context, kEarlier, kPayloads, count_, divisor_, factor));
    }
    bool finite = sent.finite();
    for (const Decoded& part : arrived) finite &= part.finite();
    for (int i = 0; i < tensors_; ++i) {
      const size_t size = SizeOf(context->input(i)), tensor = static_cast<size_t>(i);
      const float* const weights = DataOf<float>(context->input(i));
      float* const moved = Output(context, i, context->input(i).shape(), {i});
      if (!finite) {
        std::fill_n(moved, size, std::numeric_limits<float>::quiet_NaN());
        continue;
      }
      LockedSlots locked(context);
      float* const anchor = locked.Lock(anchors_, i).Current(size);
      const bool is_corrected = !corrections_.at(tensor).empty();
      float* const correction = is_corrected ? locked.Lock(corrections_, i).Current(size) : nullptr;
      if (keeps_unsent_ && moved != weights) std::copy_n(weights, size, moved);
      sent.AddTo(anchor, tensor, 1);
      for (const Decoded& part : arrived) {
        part.AddTo(anchor, tensor, 1);
        if (keeps_unsent_) part.AddTo(moved, tensor, 1);
        if (correction) part.AddTo(correction, tensor, DataOf<float>(gains)[i]);
      }
      if (!keeps_unsent_) std::copy_n(anchor, size, moved);
    }
    OutputFlag(context, finite);
  }

  const Names anchors_ = AttributeOf<Names>(def(), "anchors");
  const Names corrections_ = AttributeOf<Names>(def(), "corrections");
  const float scale_ = AttributeOf<float>(def(), "scale");
  const bool keeps_unsent_ = AttributeOf<bool>(def(), "keeps_unsent");
};

// A gauge's slot holds these mean squares, and then the sample of the weights before the step.
enum Gauge : size_t { kNewGradient, kGradient, kStep, kLargestStep, kSample };
constexpr size_t kMostSamples = 256;

// Calls visit(n, i) for the n-th element of a fixed sample, which is at i. Returns their number.
template <typename Visit>
float ForSample(size_t size, Visit visit) {
  const size_t count = std::min(size, kMostSamples);
  // A prime, so that the sample does not keep to a few channels.
  for (size_t n = 0; n < count; ++n) visit(n, n * 2654435761u % size);
  return static_cast<float>(std::max<size_t>(count, 1));
}

class CorrectOp : public PerWeightOp {
  using PerWeightOp::PerWeightOp;

  void Run(tf::OpKernelContext* context) override {
    for (int i = 0; i < count_; ++i) {
      const size_t size = SizeOf(context->input(i));
      const float* const gradient = Matching(context, i, 0);
      const float* const weights = Matching(context, i, count_);
      LockedSlots locked(context);
      float* const gauge = locked.Lock(gauges_, i).Current(kSample + kMostSamples);
      float squares = 0;
      const float count = ForSample(size, [&](size_t n, size_t at) {
        gauge[kSample + n] = weights[at];
        squares += gradient[at] * gradient[at];
      });
      gauge[kNewGradient] = std::isfinite(squares) ? squares / count : 0;
      const float* const correction = locked.Lock(corrections_, i).Current(size);
      float* const corrected = Output(context, i, context->input(i).shape(), {i});
      IntraOpWorkers(context).Split(size, [=](size_t, size_t begin, size_t end) {
        for (size_t at = begin; at < end; ++at) corrected[at] = gradient[at] - correction[at];
      });
    }
  }
};

class GaugeOp : public PerWeightOp {
  using PerWeightOp::PerWeightOp;

  void Run(tf::OpKernelContext* context) override {
    constexpr float kPace = 0.01f;
    const bool is_applied = ScalarInput<bool>(context, "is_applied");
    float* const ratios = Output(context, 0, VectorOf(static_cast<size_t>(count_)));
    for (int i = 0; i < count_; ++i) {
      const float* const weights = Matching(context, i, 0);
      LockedSlots locked(context);
      float* const gauge = locked.Lock(gauges_, i).Current(kSample + kMostSamples);
      float squares = 0;
      const float count = ForSample(SizeOf(context->input(i)), [&](size_t n, size_t at) {
        squares += (weights[at] - gauge[kSample + n]) * (weights[at] - gauge[kSample + n]);
      });
      if (is_applied && std::isfinite(squares)) {
        // One huge gradient must not set the ratio for hundreds of steps.
        const float most = gauge[kGradient] > 0 ? 100 * gauge[kGradient] : gauge[kNewGradient];
        gauge[kGradient] += kPace * (std::min(gauge[kNewGradient], most) - gauge[kGradient]);
        gauge[kStep] += kPace * (squares / count - gauge[kStep]);
        // The largest, so that a learning rate that has decayed does not blow the ratio up.
        gauge[kLargestStep] = std::max(gauge[kLargestStep], gauge[kStep]);
      }
      const float ratio = std::sqrt(gauge[kGradient] / gauge[kLargestStep]);
      ratios[i] = std::isfinite(ratio) ? ratio : 0;
    }
  }
};

REGISTER_KERNEL_BUILDER(Name("GradwireStartAnchors").Device(tf::DEVICE_CPU), StartAnchorsOp);
REGISTER_KERNEL_BUILDER(Name("GradwireMoveAnchors").Device(tf::DEVICE_CPU), MoveAnchorsOp);
REGISTER_KERNEL_BUILDER(Name("GradwireArrive").Device(tf::DEVICE_CPU), ArriveOp);
REGISTER_KERNEL_BUILDER(Name("GradwireCorrect").Device(tf::DEVICE_CPU), CorrectOp);
REGISTER_KERNEL_BUILDER(Name("GradwireGauge").Device(tf::DEVICE_CPU), GaugeOp);

}  // namespace
}  // namespace gradwire
