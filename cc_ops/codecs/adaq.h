// Adaptive quantisation: the largest `ratio` of the positive elements become their mean, and so do
// those of the negative ones. A group that is not empty keeps at least one.
//
// Layout: the count as uint32; the positive and the negative mean as float32; a bit for each
// element, set if it is negative, padded to a whole byte; and the indices.
#pragma once

#include <algorithm>
#include <vector>

#include "codecs/sparse.h"
#include "codecs/survey.h"

namespace gradwire {
namespace GRADWIRE_ISA {

// The elements of one sign, as magnitudes. The positive side's pass also stores the whole residual.
template <bool kNegative>
class OneSign : public Feedback {
 public:
  using Feedback::Feedback;

  GRADWIRE_INLINE Floats Compensated(size_t i, size_t lanes) const {
    const Floats values = Feedback::Compensated(i, lanes);
    return Max(kNegative ? -values : values, Floats{});
  }

  GRADWIRE_INLINE void KeepAllBut(LaneSet, size_t i, Floats, size_t lanes) const {
    if (!kNegative) Keep(i, Feedback::Compensated(i, lanes), lanes);
  }

  void GiveBack(size_t, float) const {}
};

class AdaqCodec : public Codec {
 public:
  explicit AdaqCodec(const CodecParams& params) : ratio_(params) {}

  size_t MaxBytes(size_t size) const override {
    const size_t count = MaxCount(size);
    return sizeof(uint32_t) + 2 * sizeof(float) + BytesFor(count) +
           IndexCoding::MaxBytes(size, count);
  }

  bool Encode(const Source& source, const Workers& workers, Writer* payload) const override {
    const auto survey = SurveyOf<2>(source, workers, [](Floats values, Floats* addends) {
      addends[0] = values > 0 ? Floats{} + 1 : Floats{};
      addends[1] = values < 0 ? Floats{} + 1 : Floats{};
    });
    if (!survey.finite()) return false;
    const auto share = [&](size_t side) {
      return ratio_.Of(static_cast<size_t>(survey.sums[side]));
    };
    const Selection sides[] = {SelectLargest(OneSign<false>(source), share(0), workers),
                               SelectLargest(OneSign<true>(source), share(1), workers)};
    const size_t count = sides[0].size() + sides[1].size();
    payload->Put(static_cast<uint32_t>(count));
    payload->Put(ReplaceByMean(sides[0], 1, Feedback(source)));
    payload->Put(ReplaceByMean(sides[1], -1, Feedback(source)));

    Buffer<uint32_t> indices(count);
    Bitmap signs(count);
    size_t next[2] = {};
    const auto head = [&](size_t side) {
      return next[side] < sides[side].size() ? sides[side].indices[next[side]] : UINT32_MAX;
    };
    for (size_t i = 0; i < count; ++i) {
      const uint32_t positive = head(0), negative = head(1);
      const bool is_negative = negative < positive;
      indices[i] = std::min(positive, negative);
      signs.bytes()[i / 8] |= static_cast<uint8_t>(is_negative << i % 8);
      next[0] += !is_negative;
      next[1] += is_negative;
    }
    payload->Put(signs.bytes(), BytesFor(count));
    IndexCoding(source.size, count).Write(indices.data(), payload);
    return true;
  }

  bool Decode(std::vector<Reader>* payloads, const Workers& workers,
              const Target& target) const override {
    std::vector<Selection> ranks;
    for (Reader& payload : *payloads) {
      const size_t count = payload.GetCount(MaxCount(target.size));
      const float means[] = {payload.Get<float>(), payload.Get<float>()};
      const uint8_t* const signs = payload.Take(BytesFor(count));
      Selection selection;
      selection.Resize(count);
      for (size_t i = 0; i < count; ++i) selection.values[i] = means[signs[i / 8] >> i % 8 & 1];
      IndexCoding(target.size, count).Read(&payload, selection.indices.data());
      ranks.push_back(std::move(selection));
    }
    return SumSelections(ranks, workers, target);
  }

 private:
  size_t MaxCount(size_t size) const { return std::min(size, ratio_.Of(size) + 2); }

  // Returns the signed mean, and leaves each element's difference from it in the residual.
  static float ReplaceByMean(const Selection& magnitudes, float sign, const Feedback feedback) {
    const size_t count = magnitudes.size();
    double sum = 0;
    for (size_t i = 0; i < count; ++i) sum += magnitudes.values[i];
    const float mean =
        sign * static_cast<float>(sum / static_cast<double>(std::max<size_t>(1, count)));
    for (size_t i = 0; i < count; ++i) {
      feedback.GiveBack(magnitudes.indices[i], sign * magnitudes.values[i] - mean);
    }
    return mean;
  }

  Ratio ratio_;
};

}  // namespace GRADWIRE_ISA
}  // namespace gradwire
