// A pass that sums over a tensor, to the same bits at any vector width and number of threads.
#pragma once

#include <array>
#include <cmath>

#include "codecs/feedback.h"

namespace gradwire {
namespace GRADWIRE_ISA {

template <size_t kSums>
struct Survey {
  bool finite() const { return largest_key < kInfinityKey; }
  float largest() const { return MagnitudeOf(largest_key); }

  void Add(const Survey& other) {
    for (size_t sum = 0; sum < kSums; ++sum) sums[sum] += other.sums[sum];
    largest_key = std::max(largest_key, other.largest_key);
  }

  std::array<double, kSums> sums = {};
  Key largest_key = 0;
  double unit = 1;  // What the values were multiplied by.
};

// Within a block, element i joins float32 accumulator i % 16. The rest is added in float64.
template <size_t kSums, typename Terms>
Survey<kSums> SurveyStripe(const Feedback feedback, const Terms terms, size_t begin, size_t end) {
  constexpr size_t kWidest = 16, kVectors = kWidest / kLanes;
  Survey<kSums> survey;
  Ints largest = {};
  ForEachBlock(begin, end, [&](size_t block, size_t block_end) {
    Floats totals[kVectors][kSums] = {};
    const auto add = [&](size_t vector, size_t i, auto lanes) __attribute__((always_inline)) {
      const Floats values = feedback.Compensated(i, lanes);
      largest = Max(largest, KeyOf(values));
      Floats addends[kSums];
      terms(values, addends);
#pragma GCC unroll 4
      for (size_t sum = 0; sum < kSums; ++sum) {
        totals[vector][sum] += FirstLanes(lanes) ? addends[sum] : Floats{};
      }
    };
    size_t i = block;
    for (; i + kWidest <= block_end; i += kWidest) {
#pragma GCC unroll 4
      for (size_t vector = 0; vector < kVectors; ++vector) add(vector, i + vector * kLanes, kLanes);
    }
#pragma GCC unroll 4
    for (size_t vector = 0; vector < kVectors; ++vector, i += kLanes) {
      if (i < block_end) add(vector, i, std::min(kLanes, block_end - i));
    }
    for (size_t sum = 0; sum < kSums; ++sum) {
      for (size_t lane = 0; lane < kWidest; ++lane) {
        survey.sums[sum] += totals[lane / kLanes][sum][lane % kLanes];
      }
    }
  });
  survey.largest_key = Largest(largest);
  return survey;
}

// Sums what terms(values, addends) writes for each vector of compensated elements.
template <size_t kSums, typename Terms>
Survey<kSums> SurveyOf(const Source& source, const Workers& workers, Terms terms) {
  Survey<kSums> survey;
  const auto stripes = workers.ByStripe(source.size, [&](size_t begin, size_t end) {
    return SurveyStripe<kSums>(Feedback(source), terms, begin, end);
  });
  for (const auto& stripe : stripes) survey.Add(stripe);
  return survey;
}

// For sums that float32 might not hold, such as those of squares. terms(values, unit, addends)
// multiplies the values by `unit`: 1, or in a second pass a power of two that brings them near 1.
template <size_t kSums, typename Terms>
Survey<kSums> ScaledSurveyOf(const Source& source, const Workers& workers, Terms terms) {
  const auto survey_in = [&](float unit) {
    const auto scaled = [=](Floats values, Floats* addends) { terms(values, unit, addends); };
    Survey<kSums> survey = SurveyOf<kSums>(source, workers, scaled);
    survey.unit = unit;
    return survey;
  };
  const Survey<kSums> survey = survey_in(1);
  if (!survey.finite() || survey.largest_key == 0) return survey;
  const int exponent = std::ilogb(survey.largest());
  if (std::abs(exponent) < 40) return survey;
  return survey_in(std::ldexp(1.0f, std::max(-126, std::min(126, -exponent))));
}

}  // namespace GRADWIRE_ISA
}  // namespace gradwire
