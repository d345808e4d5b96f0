// Quantisers that round up or down at random, so that the mean is the element.
#pragma once

#include <cfloat>
#include <cmath>

#include "codecs/quantising.h"
#include "codecs/random.h"
#include "codecs/survey.h"

namespace gradwire {
namespace GRADWIRE_ISA {

// Code c stands for (c - levels) * scale, so the codes cover `levels` steps either side of zero.
// A magnitude beyond the last step is clipped to it.
struct EvenSteps : QuantiserBase<1> {
  size_t codes() const { return 2 * static_cast<size_t>(levels) + 1; }

  void Span(double reach, const Source& source) {
    const double step = std::min<double>(reach / levels, FLT_MAX);
    scales[0] = reach > 0 ? std::max(FLT_MIN, static_cast<float>(step)) : 0;
    per_step = reach > 0 ? 1 / scales[0] : 0;
    random = RandomStream(source.stream);
  }

  GRADWIRE_INLINE Floats Steps(Floats values) const {
    return Min(Abs(values) * per_step, Floats{} + static_cast<float>(levels));
  }

  GRADWIRE_INLINE Ints CodeOf(Floats values, Ints level) const {
    return levels + (values < 0 ? -level : level);
  }

  GRADWIRE_INLINE Ints Code(Floats values, size_t i, size_t) const {
    const Floats steps = Steps(values);
    const Ints below = Truncate(steps);
    return CodeOf(values, below - (random.Uniform(i) < steps - ToFloats(below)));
  }

  GRADWIRE_INLINE Floats Value(Ints read) const { return ToFloats(read - levels) * scales[0]; }

  int32_t levels = 1;
  float per_step = 0;
  RandomStream random;
};

// QSGD: the steps reach the tensor's Euclidean norm.
template <bool kMoreThan127Levels>
struct Qsgd : EvenSteps {
  static constexpr bool kHasHighByte = kMoreThan127Levels;

  explicit Qsgd(const CodecParams& params) {
    levels = static_cast<int32_t>(Param(params, "quantum_num", 1, kHasHighByte ? 32767 : 127));
  }

  bool Fit(const Source& source, const Workers& workers) {
    const auto squares = Squares(source, workers);
    if (squares.finite()) Span(Norm(squares), source);
    return squares.finite();
  }

  static Survey<1> Squares(const Source& source, const Workers& workers) {
    return ScaledSurveyOf<1>(source, workers, [](Floats values, float scale, Floats* addends) {
      addends[0] = (values * scale) * (values * scale);
    });
  }

  static double Norm(const Survey<1>& squares) { return std::sqrt(squares.sums[0]) / squares.unit; }
};

// TernGrad: one step, which reaches the largest magnitude or 2.5 standard deviations if that is
// less. A constant tensor has no deviation, and is not clipped.
struct TernGrad : EvenSteps {
  explicit TernGrad(const CodecParams&) {}

  bool Fit(const Source& source, const Workers& workers) {
    // Measuring from an element, not from zero, keeps a small spread from cancelling out.
    const float origin = Feedback(source).Compensated(source.size / 2, 1)[0];
    const auto survey =
        ScaledSurveyOf<2>(source, workers, [=](Floats values, float scale, Floats* addends) {
          addends[0] = values * scale - origin * scale;
          addends[1] = addends[0] * addends[0];
        });
    if (!survey.finite()) return false;
    const auto size = static_cast<double>(source.size);
    const double mean = survey.sums[0] / size, variance = survey.sums[1] / size - mean * mean;
    const double largest = survey.largest(), unit = survey.unit;
    Span(variance > 0 ? std::min(largest, 2.5 * std::sqrt(variance) / unit) : largest, source);
    return true;
  }
};

// Natural compression: rounds to a power of two. The code is the float's top nine bits.
struct Natural : QuantiserBase<0> {
  static constexpr bool kHasHighByte = true;

  explicit Natural(const CodecParams&) {}
  size_t codes() const { return 512; }

  bool Fit(const Source& source, const Workers&) {
    random = RandomStream(source.stream);
    return true;
  }

  // A random mantissa carries into the exponent with just the right probability.
  GRADWIRE_INLINE Ints Code(Floats values, size_t i, size_t) const {
    return reinterpret_cast<Ints>((reinterpret_cast<Words>(values) + (random.Bits(i) >> 9)) >> 23);
  }

  GRADWIRE_INLINE Floats Value(Ints read) const {
    return reinterpret_cast<Floats>(reinterpret_cast<Words>(read) << 23);
  }

  RandomStream random;
};

}  // namespace GRADWIRE_ISA
}  // namespace gradwire
