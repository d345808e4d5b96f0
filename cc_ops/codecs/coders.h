// Quantisers for the values that a sparsifier has selected from a residual.
#pragma once

#include "codecs/half.h"
#include "codecs/stochastic.h"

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
    double norm = 0;
    const auto survey = this->Measure(source, workers, &norm);
    const double step = kWidestStep * norm / std::sqrt(static_cast<double>(source.size));
    if (survey.finite())
      this->Span(std::min<double>(survey.largest(), this->levels * step), source);
    return survey.finite();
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

}  // namespace GRADWIRE_ISA
}  // namespace gradwire
