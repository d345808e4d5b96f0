// A selection as a bitmap, which is faster than a list of indices once it holds more than a few
// elements in a hundred.
#pragma once

#include <vector>

#include "codecs/averaging.h"
#include "codecs/feedback.h"

namespace gradwire {
namespace GRADWIRE_ISA {

// One bit for each element, with room for whole-vector and whole-word access past the last.
class Bitmap {
 public:
  explicit Bitmap(size_t size) : words_(size / 64 + 2) {}

  // A copy of a payload's next `count` bytes.
  Bitmap(Reader* payload, size_t count) : Bitmap(8 * count) {
    std::memcpy(bytes(), payload->Take(count), count);
  }

  uint8_t* bytes() { return reinterpret_cast<uint8_t*>(words_.data()); }
  const uint8_t* bytes() const { return reinterpret_cast<const uint8_t*>(words_.data()); }
  bool Has(size_t i) const { return words_[i / 64] >> i % 64 & 1; }
  void Add(size_t i) { words_[i / 64] |= uint64_t{1} << i % 64; }

  // How many are set, in all or in the words that hold [begin, end).
  size_t Count() const { return Count(0, 64 * words_.size()); }
  size_t Count(size_t begin, size_t end) const {
    size_t count = 0;
    for (size_t i = begin; i < end; i += 64) count += OnesIn(words_[i / 64]);
    return count;
  }

  // Calls visit(i) for each that is set, in ascending order.
  template <typename Visit>
  GRADWIRE_INLINE void ForEach(Visit visit) const {
    for (size_t i = 0; i < words_.size(); ++i) {
      for (uint64_t word = words_[i]; word != 0; word &= word - 1) {
        visit(64 * i + static_cast<size_t>(__builtin_ctzll(word)));
      }
    }
  }

  void ToIndices(uint32_t* indices) const {
    ForEach([&](size_t i) { *indices++ = static_cast<uint32_t>(i); });
  }

 private:
  std::vector<uint64_t> words_;
};

// Goes through [begin, end), and writes to `packed` what take(values, i, &sent) selects. That
// returns the lanes, and may change what is `sent` for them. Returns whether all was finite.
template <typename Take>
bool PackPart(const Feedback feedback, const Take take, size_t begin, size_t end, Writer* packed) {
  alignas(64) float taken[kBlock + kLanes];
  Ints largest = {};
  ForEachBlock(begin, end, [&](size_t first, size_t last) {
    size_t count = 0;
    ForEachVector(first, last, [&](size_t i, auto lanes) __attribute__((always_inline)) {
      const Floats values = feedback.Compensated(i, lanes);
      Floats sent = values;
      const LaneSet set = take(values, i, &sent);
      set.Pack(sent, taken + count);
      count += set.size();
      const Floats unsent = values - (sent - set.Clear(sent));
      feedback.Keep(i, unsent, lanes);
      largest = Max(largest, KeyOf(unsent));
    });
    packed->Put(taken, count * sizeof(float));
  });
  return Largest(largest) < kInfinityKey;
}

// The same for a whole tensor.
template <typename Take>
bool PackValues(const Source& source, const Workers& workers, Take take, Writer* payload) {
  return AppendInParts(source.size, workers, payload,
                       [&](size_t begin, size_t end, Writer* packed) {
                         return PackPart(Feedback(source), take, begin, end, packed);
                       });
}

// As AddToBlock, for the values that `packed` points to, which it moves past them.
inline bool AddMarked(const Bitmap& bitmap, const uint8_t** packed, const Turn turn,
                      const Target& target) {
  const size_t bytes = bitmap.Count(turn.first, turn.last) * sizeof(float);
  // A copy, as unpacking reads a whole vector, and the payload may end sooner.
  alignas(64) float values[kBlock + kLanes];
  std::memcpy(values, *packed, bytes);
  *packed += bytes;
  const float* next = values;
  const uint8_t* const marks = bitmap.bytes();
  return AddToBlock(target, turn, [&](size_t i, size_t) __attribute__((always_inline)) {
    const LaneSet set = LaneSet::At(marks, i);
    next += set.size();
    return set.Unpack<Floats>(next - set.size());
  });
}

// Adds up the ranks' packed values, each at the places that its bitmap marks.
inline bool SumMarked(const std::vector<Bitmap>& bitmaps, const std::vector<const uint8_t*>& values,
                      const Workers& workers, const Target& target) {
  return workers.All(target.size, [&](size_t begin, size_t end) {
    std::vector<const uint8_t*> next = values;
    for (size_t rank = 0; rank < next.size(); ++rank) {
      next[rank] += bitmaps[rank].Count(0, begin) * sizeof(float);
    }
    return TakeTurns(begin, end, next.size(), [&](const Turn turn) {
      return AddMarked(bitmaps[turn.rank], &next[turn.rank], turn, target);
    });
  });
}

}  // namespace GRADWIRE_ISA
}  // namespace gradwire
