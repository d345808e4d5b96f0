// The 8-bit dynamic format. The scale is the largest magnitude. A code's top bit is the sign, and
// the rest picks the nearest of 128 levels in [0, 1):
// zero; for decade j = 1...6, times 10^(j - 6), the midpoints of 2^(j - 1) equal parts of
// [0.1, 0.45] and as many of [0.45, 1]; and a last one just below 1.
#pragma once

#include <cfloat>
#include <cmath>

#include "codecs/quantising.h"
#include "codecs/survey.h"

namespace gradwire {
namespace GRADWIRE_ISA {

// The levels form 14 evenly spaced runs, and no binade holds more than one border between runs. So
// a share's exponent and one comparison find its run, and a multiplication its level.
struct U8BitTables {
  static constexpr int32_t kBinades = 32, kRuns = 16;

  U8BitTables() {
    AddRun(0, 0, 1);
    double decade = 1e-5;
    for (int parts = 1; parts <= 32; parts *= 2, decade *= 10) {
      AddRun(0.1 * decade, 0.45 * decade, parts);
      AddRun(0.45 * decade, decade, parts);
    }
    AddRun(0.99570298, 0.99570298, 1);

    for (int binade = 0; binade < kBinades; ++binade) {
      const float start = std::ldexp(1.0f, binade + 1 - kBinades);
      int run = 0;
      while (run + 1 < runs && BorderAfter(run) < start) ++run;
      first_run[binade] = static_cast<float>(run);
      border[binade] = run + 1 < runs ? BorderAfter(run) : FLT_MAX;
    }
  }

  void AddRun(double low, double high, int parts) {
    const double step = (high - low) / parts;
    first_level[runs] = static_cast<float>(count);
    last_place[runs] = static_cast<float>(parts - 1);
    start_of[runs] = static_cast<float>(low);
    per_step[runs++] = static_cast<float>(step > 0 ? 1 / step : 0);
    for (int i = 0; i < parts; ++i) levels[count++] = static_cast<float>(low + step * (i + 0.5));
  }

  float BorderAfter(int run) const {
    const auto next = static_cast<size_t>(first_level[run + 1]);
    return (levels[next - 1] + levels[next]) / 2;
  }

  GRADWIRE_INLINE Ints Nearest(Floats shares) const {
    const Ints binade = Max((KeyOf(shares) >> 23) - (128 - kBinades), Ints{}) & (kBinades - 1);
    const Ints run =
        Truncate(Lookup(first_run, kBinades, binade)) - (Lookup(border, kBinades, binade) < shares);
    const Floats place = (shares - Lookup(start_of, kRuns, run)) * Lookup(per_step, kRuns, run);
    const Floats within = Min(Max(place, Floats{}), Lookup(last_place, kRuns, run));
    return Truncate(Lookup(first_level, kRuns, run)) + Truncate(within);
  }

  alignas(64) float levels[128] = {};
  float first_run[kBinades] = {}, border[kBinades] = {};
  float start_of[32] = {}, per_step[32] = {}, first_level[32] = {}, last_place[32] = {};
  int runs = 0, count = 0;
};

struct U8Bit : QuantiserBase<1> {
  explicit U8Bit(const CodecParams&) {
    static const U8BitTables shared;
    tables = &shared;
  }

  size_t codes() const { return 256; }

  bool Fit(const Source& source, const Workers& workers) {
    const auto survey =
        SurveyOf<1>(source, workers, [](Floats, Floats* addends) { addends[0] = Floats{}; });
    scales[0] = survey.largest();
    return survey.finite();
  }

  GRADWIRE_INLINE Ints Code(Floats values, size_t, size_t) const {
    return tables->Nearest(Abs(values) / std::max(scales[0], FLT_MIN)) | ((values < 0) & 128);
  }

  GRADWIRE_INLINE Floats Value(Ints read) const {
    const Floats magnitudes = Lookup(tables->levels, 128, read & 127) * scales[0];
    return read > 127 ? -magnitudes : magnitudes;
  }

  const U8BitTables* tables;
};

}  // namespace GRADWIRE_ISA
}  // namespace gradwire
