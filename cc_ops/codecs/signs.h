// The one-bit quantisers. Code 1 is a negative element, and code 0 any other.
#pragma once

#include "codecs/quantising.h"
#include "codecs/survey.h"

namespace gradwire {
namespace GRADWIRE_ISA {

template <size_t kScales>
struct SignQuantiser : QuantiserBase<kScales> {
  explicit SignQuantiser(const CodecParams&) {}
  size_t codes() const { return 2; }
  GRADWIRE_INLINE Ints Code(Floats values, size_t, size_t) const { return (values < 0) & 1; }
};

// signSGD: the result is the majority's sign, and 0 in a tie. One bit cannot say zero, so a zero is
// sent as negative where the stream is odd: on every second rank, whose votes cancel the others'.
struct SignSgd : SignQuantiser<0> {
  using SignQuantiser::SignQuantiser;
  static constexpr bool kVotes = true;

  bool Fit(const Source& source, const Workers&) {
    zero_code = static_cast<int32_t>(source.stream & 1);
    return true;
  }

  GRADWIRE_INLINE Ints Code(Floats values, size_t, size_t) const {
    return ((values < 0) & 1) | ((values == 0) & zero_code);
  }

  GRADWIRE_INLINE Floats Value(Ints codes) const { return ToFloats(1 - 2 * codes); }

  int32_t zero_code = 0;
};

// Signum: signSGD on m = decay * m + (1 - decay) * p, which it keeps as the source's momentum.
struct Signum : SignSgd {
  using SignSgd::SignSgd;

  bool Fit(const Source& source, const Workers& workers) {
    if (!source.momentum.next) throw std::invalid_argument("signum needs a momentum slot");
    momentum = source.momentum;
    return SignSgd::Fit(source, workers);
  }

  GRADWIRE_INLINE Ints Code(Floats values, size_t i, size_t lanes) const {
    const Floats smoothed =
        momentum.decay * Load<Floats>(momentum.now + i, lanes) + (1 - momentum.decay) * values;
    Store(momentum.next + i, smoothed, lanes);
    return SignSgd::Code(smoothed, i, lanes);
  }

  Carried momentum;
};

// EF-signSGD: the scale is the mean magnitude.
struct ScaledSign : SignQuantiser<1> {
  using SignQuantiser::SignQuantiser;

  bool Fit(const Source& source, const Workers& workers) {
    const auto survey = ScaledSurveyOf<1>(
        source, workers,
        [](Floats values, float scale, Floats* addends) { addends[0] = Abs(values * scale); });
    scales[0] = static_cast<float>(survey.sums[0] / survey.unit / static_cast<double>(source.size));
    return survey.finite();
  }

  GRADWIRE_INLINE Floats Value(Ints codes) const {
    return codes != 0 ? Floats{} - scales[0] : Floats{} + scales[0];
  }
};

// One-bit SGD: the scales are the means of the two groups, by code. An empty group's is 0.
struct GroupMeans : SignQuantiser<2> {
  using SignQuantiser::SignQuantiser;

  bool Fit(const Source& source, const Workers& workers) {
    const auto survey =
        ScaledSurveyOf<3>(source, workers, [](Floats values, float scale, Floats* addends) {
          addends[0] = Max(values, Floats{}) * scale;
          addends[1] = Min(values, Floats{}) * scale;
          addends[2] = values < 0 ? Floats{} + 1 : Floats{};
        });
    const double counts[] = {static_cast<double>(source.size) - survey.sums[2], survey.sums[2]};
    for (size_t code = 0; code < 2; ++code) {
      scales[code] =
          static_cast<float>(survey.sums[code] / survey.unit / std::max(1.0, counts[code]));
    }
    return survey.finite();
  }

  GRADWIRE_INLINE Floats Value(Ints codes) const {
    return codes != 0 ? Floats{} + scales[1] : Floats{} + scales[0];
  }
};

}  // namespace GRADWIRE_ISA
}  // namespace gradwire
