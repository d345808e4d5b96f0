// The 8-bit dynamic format. The scale is the largest magnitude. A code's top bit is the sign, and
// the rest picks the nearest of 128 levels in [0, 1).
#pragma once

#include <cfloat>
#include <cmath>

#include "codecs/quantising.h"
#include "codecs/sorted_search.h"
#include "codecs/survey.h"

namespace gradwire {
namespace GRADWIRE_ISA {

struct U8Bit : QuantiserBase<1> {
  static constexpr unsigned kDepth = 7;

  // Zero; for decade j = 1...6, times 10^(j - 6), the midpoints of 2^(j - 1) equal parts of
  // [0.1, 0.45] and as many of [0.45, 1]; and a last level just below 1.
  struct Tables {
    Tables() : levels{0} {
      double decade = 1e-5;
      for (int parts = 1; parts <= 32; parts *= 2, decade *= 10) {
        for (const auto& range : {std::make_pair(0.1, 0.35), std::make_pair(0.45, 0.55)}) {
          for (int part = 0; part < parts; ++part) {
            const double middle = range.first + range.second * (part + 0.5) / parts;
            levels.push_back(static_cast<float>(decade * middle));
          }
        }
      }
      levels.push_back(0.99570298f);
      std::vector<float> edges;
      for (size_t i = 1; i < levels.size(); ++i) edges.push_back((levels[i - 1] + levels[i]) / 2);
      tree = SearchTree(edges, kDepth);
    }
    std::vector<float> levels;
    std::vector<float> tree;
  };

  explicit U8Bit(const CodecParams&) {
    static const Tables tables;
    levels = tables.levels.data();
    tree = tables.tree.data();
  }

  size_t codes() const { return 256; }

  bool Fit(const Source& source, const Workers& workers) {
    const auto survey =
        SurveyOf<1>(source, workers, [](Floats, Floats* addends) { addends[0] = Floats{}; });
    scales[0] = survey.largest();
    return survey.finite();
  }

  GRADWIRE_INLINE Ints Code(Floats values, size_t, size_t) const {
    const Floats shares = Abs(values) / std::max(scales[0], FLT_MIN);
    return EdgesBelow(tree, kDepth, shares) | ((values < 0) & 128);
  }

  GRADWIRE_INLINE Floats Value(Ints read) const {
    const Floats magnitudes = Lookup(levels, 128, read & 127) * scales[0];
    return read > 127 ? -magnitudes : magnitudes;
  }

  const float* levels;
  const float* tree;
};

}  // namespace GRADWIRE_ISA
}  // namespace gradwire
