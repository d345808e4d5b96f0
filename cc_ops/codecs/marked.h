// A selection as a bitmap, which is faster than a list of indices once it holds more than a few
// elements in a hundred.
#pragma once

#include <algorithm>
#include <vector>

#include "codecs/averaging.h"
#include "codecs/feedback.h"

namespace gradwire {
namespace GRADWIRE_ISA {

// One bit for each element, with room for whole-vector and whole-word access past the last.
class Bitmap {
 public:
  explicit Bitmap(size_t size) : words_(size / 64 + 2) {}

  uint8_t* bytes() { return reinterpret_cast<uint8_t*>(words_.data()); }
  const uint8_t* bytes() const { return reinterpret_cast<const uint8_t*>(words_.data()); }
  bool Has(size_t i) const { return words_[i / 64] >> i % 64 & 1; }
  void Add(size_t i) { words_[i / 64] |= uint64_t{1} << i % 64; }

  // How many are set below `end`, a multiple of 64; or in all.
  size_t Count(size_t end = SIZE_MAX) const {
    size_t count = 0;
    for (size_t i = 0; i < std::min(words_.size(), end / 64); ++i) count += OnesIn(words_[i]);
    return count;
  }

  void ToIndices(uint32_t* indices) const {
    for (size_t i = 0; i < words_.size(); ++i) {
      for (uint64_t word = words_[i]; word != 0; word &= word - 1) {
        *indices++ = static_cast<uint32_t>(64 * i + static_cast<size_t>(__builtin_ctzll(word)));
      }
    }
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
  return AppendInParts(source.size, sizeof(float), workers, payload,
                       [&](size_t begin, size_t end, Writer* packed) {
                         return PackPart(Feedback(source), take, begin, end, packed);
                       });
}

// Reads the values that belong to a bitmap, block after block.
class MarkedReader {
 public:
  MarkedReader(const Bitmap& bitmap, const uint8_t* values, size_t begin)
      : bitmap_(bitmap.bytes()), next_(values + bitmap.Count(begin) * sizeof(float)) {}

  // As AddToBlock.
  bool AddTo(const Target& target, size_t first, size_t last, size_t rank, size_t ranks) {
    size_t count = 0;
    for (size_t i = first; i < last; i += 64) {
      count += OnesIn(LoadUnaligned<uint64_t>(bitmap_ + i / 8));
    }
    // A copy, as unpacking reads a whole vector, and the payload may end sooner.
    alignas(64) float values[kBlock + kLanes];
    std::memcpy(values, next_, count * sizeof(float));
    next_ += count * sizeof(float);
    const float* next = values;
    const uint8_t* const bitmap = bitmap_;
    return AddToBlock(target, first, last, rank, ranks,
                      [&](size_t i, size_t) __attribute__((always_inline)) {
                        const LaneSet set = LaneSet::At(bitmap, i);
                        next += set.size();
                        return set.Unpack<Floats>(next - set.size());
                      });
  }

 private:
  const uint8_t* bitmap_;
  const uint8_t* next_;
};

}  // namespace GRADWIRE_ISA
}  // namespace gradwire
