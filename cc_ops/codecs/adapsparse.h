// Adaptive sparsification: element x is sent, as x / q, with probability q = min(|x| / level, 1).
// The level is the one at which the probabilities add up to ratio * size.
#pragma once

#include <algorithm>
#include <cfloat>
#include <cmath>

#include "codecs/random.h"
#include "codecs/sparse.h"
#include "codecs/survey.h"

namespace gradwire {
namespace GRADWIRE_ISA {

class AdapSparseCodec : public SparseCodec {
 public:
  explicit AdapSparseCodec(const CodecParams& params) : ratio_(params) {}

  size_t ExpectedCount(size_t size) const override { return ratio_.Of(size); }

  bool Select(const Source& source, const Workers& workers, Selection* selection) const override {
    const double level = Level(source, workers);
    return level <= FLT_MAX && SelectWhere(source, workers, Draw(level, source), selection);
  }

  bool Encode(const Source& source, const Workers& workers, Writer* payload) const override {
    const double level = Level(source, workers);
    return level <= FLT_MAX && WriteWhere(source, workers, Draw(level, source), payload);
  }

 private:
  struct Draw {
    Draw(double exact_level, const Source& source)
        : level(static_cast<float>(exact_level)), random(source.stream) {}

    GRADWIRE_INLINE LaneSet operator()(Floats values, size_t i, Floats* sent) const {
      *sent = WithSignOf(values, Max(Abs(values), Floats{} + level));
      return LaneSet::Greater(KeyOf(values), KeyOf(random.Uniform(i) * level));
    }

    float level;
    RandomStream random;
  };

  // Zero if there are no more non-zero elements than may be sent. NaN if one is not finite.
  double Level(const Source& source, const Workers& workers) const {
    const double budget = ratio_.Times(source.size);
    // Fewer than `budget` elements can be certain, so only the largest few need to be looked at.
    const auto wanted = static_cast<size_t>(std::ceil(budget));
    const Selection top = SelectLargest(Feedback(WithoutWrites(source)), wanted, workers);
    Key smallest = top.size() < wanted ? 0 : kInfinityKey;
    for (size_t i = 0; i < top.size(); ++i) smallest = std::min(smallest, KeyOf(top.values[i]));
    // The magnitudes up to `smallest` are never certain, so their sum will do.
    const auto survey =
        ScaledSurveyOf<1>(source, workers, [=](Floats values, float scale, Floats* addends) {
          addends[0] = KeyOf(values) > smallest ? Floats{} : Abs(values) * scale;
        });
    const double rest = survey.finite() ? survey.sums[0] / survey.unit : NAN;
    if (!(rest > 0)) return rest;

    // Each round makes the elements above the level certain, which lowers it for the others.
    double level = INFINITY;
    for (size_t certain_before = SIZE_MAX;;) {
      size_t certain = 0;
      double uncertain_sum = rest;
      for (size_t i = 0; i < top.size(); ++i) {
        const double magnitude = KeyOf(top.values[i]) > smallest ? std::abs(top.values[i]) : 0;
        certain += magnitude > level;
        uncertain_sum += magnitude > level ? 0 : magnitude;
      }
      if (certain == certain_before) return level;
      certain_before = certain;
      level = std::min(level, uncertain_sum / (budget - static_cast<double>(certain)));
      if (level >= survey.largest()) return level;
    }
  }

  Ratio ratio_;
};

}  // namespace GRADWIRE_ISA
}  // namespace gradwire
