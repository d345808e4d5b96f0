// The last stage of every decoder: from the ranks' sum to the result.
#pragma once

#include "codecs/simd.h"
#include "kernels/codec.h"

namespace gradwire {
namespace GRADWIRE_ISA {

// Turns sums into results, and notes whether they are all finite.
class Averager {
 public:
  explicit Averager(const Target& target) : divisor_(target.divisor), factor_(target.factor) {}

  GRADWIRE_INLINE Floats operator()(Floats sums) {
    const Floats results = (divisor_ == 1 ? sums : sums / divisor_) * factor_;
    largest_ = Max(largest_, KeyOf(results));
    return results;
  }

  bool finite() const { return Largest(largest_) < kInfinityKey; }

 private:
  float divisor_;
  float factor_;
  Ints largest_ = {};
};

// One of `ranks` adds its values to the block [first, last).
struct Turn {
  size_t first, last, rank, ranks;
};

// Calls add(turn) for every rank, block after block. Returns whether all of the calls were true.
template <typename Add>
GRADWIRE_INLINE bool TakeTurns(size_t begin, size_t end, size_t ranks, Add add) {
  bool all = true;
  ForEachBlock(begin, end, [&](size_t first, size_t last) __attribute__((always_inline)) {
    for (size_t rank = 0; rank < ranks; ++rank) all &= add(Turn{first, last, rank, ranks});
  });
  return all;
}

// Adds one rank's values to a block of the target, so that the target's memory is written once:
// the first rank stores, and the last one averages. `value_at(i, lanes)` gives the rank's values.
template <bool kVotes = false, typename ValueAt>
GRADWIRE_INLINE bool AddToBlock(const Target target, const Turn turn, ValueAt value_at) {
  Averager average(target);
  ForEachVector(turn.first, turn.last, [&](size_t i, auto lanes) __attribute__((always_inline)) {
    Floats sums = value_at(i, lanes);
    if (turn.rank > 0) sums = Load<Floats>(target.values + i, lanes) + sums;
    if (turn.rank + 1 == turn.ranks) {
      if (kVotes) sums = Max(Min(sums, Floats{} + 1), Floats{} - 1);  // A sum of signs is whole.
      sums = average(FirstLanes(lanes) ? sums : Floats{});
    }
    Store(target.values + i, sums, lanes);
  });
  return average.finite();
}

}  // namespace GRADWIRE_ISA
}  // namespace gradwire
