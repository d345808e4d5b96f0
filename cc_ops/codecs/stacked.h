// A sparsifier whose values pass through a second codec, such as topk+sign. The payload is the
// sparsifier's indices, and then the coder's payload for the values as one tensor.
#pragma once

#include <memory>
#include <utility>
#include <vector>

#include "codecs/half.h"
#include "codecs/sparse.h"
#include "codecs/stochastic.h"
#include "kernels/mixing.h"

namespace gradwire {
namespace GRADWIRE_ISA {

// QSGD's or TernGrad's codes, to the nearest step. Their own rounding can err by more than a value,
// and a residual that takes such errors up grows without bound.
template <bool kMoreThan127Levels>
struct NearestSteps : Qsgd<kMoreThan127Levels> {
  using Qsgd<kMoreThan127Levels>::Qsgd;

  // The steps reach the largest value, unless that would round most others to 0.
  bool Fit(const Source& source, const Workers& workers) {
    constexpr double kWidestStep = 1.224;  // Max's best for three levels, in root mean squares.
    const auto squares = this->Squares(source, workers);
    if (!squares.finite()) return false;
    const double norm = this->Norm(squares);
    const double step = kWidestStep * norm / std::sqrt(static_cast<double>(source.size));
    this->Span(std::min<double>(squares.largest(), this->levels * step), source);
    return true;
  }

  GRADWIRE_INLINE Ints Code(Floats values, size_t, size_t) const {
    return this->CodeOf(values, Truncate(this->Steps(values) + 0.5f));
  }
};

// float16 in units of a power of two, since a residual adds up to far more than any gradient.
struct ScaledHalves : QuantiserBase<1> {
  static constexpr bool kHasHighByte = true;

  explicit ScaledHalves(const CodecParams&) {}
  size_t codes() const { return 1 << 16; }

  bool Fit(const Source& source, const Workers& workers) {
    const auto survey =
        SurveyOf<1>(source, workers, [](Floats, Floats* sums) { *sums = Floats{}; });
    if (!survey.finite()) return false;
    scales[0] = std::ldexp(1.0f, std::max(std::ilogb(survey.largest()), 14) - 14);
    return true;
  }

  GRADWIRE_INLINE Ints Code(Floats values, size_t, size_t) const {
    const Halves halves = ToHalves(values / scales[0]);
    Ints bits = {};
    for (size_t lane = 0; lane < kLanes; ++lane) bits[lane] = halves[lane];
    return bits;
  }

  GRADWIRE_INLINE Floats Value(Ints bits) const {
    Halves halves = {};
    for (size_t lane = 0; lane < kLanes; ++lane) halves[lane] = static_cast<uint16_t>(bits[lane]);
    return FromHalves(halves) * scales[0];
  }
};

class StackedCodec : public Codec {
 public:
  StackedCodec(std::unique_ptr<Sparsifier> sparsifier, std::unique_ptr<Codec> coder)
      : sparsifier_(std::move(sparsifier)), coder_(std::move(coder)) {}

  size_t MaxBytes(size_t size) const override {
    const size_t count = sparsifier_->MaxCount(size);
    return sparsifier_->MaxIndexBytes(size, count) + coder_->MaxBytes(count);
  }

  size_t ExpectedBytes(size_t size) const override {
    const size_t count = sparsifier_->ExpectedCount(size);
    return sparsifier_->MaxIndexBytes(size, count) + (count ? coder_->ExpectedBytes(count) : 0);
  }

  bool Encode(const Source& source, const Workers& workers, Writer* payload) const override {
    Selection selection;
    if (!sparsifier_->Select(source, workers, &selection)) return false;
    sparsifier_->WriteIndices(selection, source.size, payload);
    const size_t count = selection.size();
    if (count == 0) return true;
    float* const residual = source.residual.next;
    Buffer<float> rounding(count);
    const Source values{selection.values.data(),    count, 1,
                        {nullptr, rounding.data()}, {},    CoderStream(source.stream)};
    if (!coder_->Encode(values, workers, payload)) return false;
    for (size_t i = 0; residual && i < count; ++i) residual[selection.indices[i]] += rounding[i];
    return true;
  }

  bool Decode(std::vector<Reader>* payloads, const Workers& workers,
              const Target& target) const override {
    std::vector<Selection> selections;
    for (Reader& payload : *payloads) {
      selections.push_back(sparsifier_->ReadIndices(&payload, target));
      Buffer<float>& values = selections.back().values;
      if (values.size() == 0) continue;
      std::vector<Reader> one{payload};
      const Target own{values.data(), values.size(), 1, 1, CoderStream(target.stream)};
      if (!coder_->Decode(&one, workers, own)) return false;
      payload = one[0];
    }
    return SumSelections(selections, workers, target);
  }

 private:
  // So that how an element is rounded does not follow from whether it was drawn.
  static uint64_t CoderStream(uint64_t stream) { return Mix(~stream); }

  std::unique_ptr<Sparsifier> sparsifier_;
  std::unique_ptr<Codec> coder_;
};

}  // namespace GRADWIRE_ISA
}  // namespace gradwire
