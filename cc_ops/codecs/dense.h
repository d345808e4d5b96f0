// Codecs that send every element, each in the same number of bytes.
#pragma once

#include <vector>

#include "codecs/averaging.h"
#include "codecs/feedback.h"
#include "codecs/half.h"

namespace gradwire {
namespace GRADWIRE_ISA {

struct Float32Format {
  using Vector = Floats;
  static GRADWIRE_INLINE Vector Narrow(Floats values) { return values; }
  static GRADWIRE_INLINE Floats Widen(Vector values) { return values; }
};

struct Float16Format {
  using Vector = Halves;
  static GRADWIRE_INLINE Vector Narrow(Floats values) { return ToHalves(values); }
  static GRADWIRE_INLINE Floats Widen(Vector halves) { return FromHalves(halves); }
};

// Layout: the elements in order, as `Format` stores them.
template <typename Format>
class CastCodec : public Codec {
 public:
  explicit CastCodec(const CodecParams&) {}

  size_t MaxBytes(size_t size) const override { return size * kWidth; }

  bool Encode(const Source& source, const Workers& workers, Writer* payload) const override {
    uint8_t* const bytes = payload->Take(MaxBytes(source.size));
    return workers.All(source.size, [&](size_t begin, size_t end) {
      return EncodePart(Feedback(source), begin, end, bytes);
    });
  }

  bool Decode(std::vector<Reader>* payloads, const Workers& workers,
              const Target& target) const override {
    std::vector<const uint8_t*> ranks;
    for (Reader& payload : *payloads) ranks.push_back(payload.Take(MaxBytes(target.size)));
    return workers.All(target.size, [&](size_t begin, size_t end) {
      return DecodePart(ranks.data(), ranks.size(), begin, end, target);
    });
  }

 private:
  using Vector = typename Format::Vector;
  static constexpr size_t kWidth = sizeof(Vector) / kLanes;

  static bool EncodePart(const Feedback feedback, size_t begin, size_t end, uint8_t* bytes) {
    Ints largest = {};
    ForEachVector(begin, end, [&](size_t i, auto lanes) {
      const Floats values = feedback.Compensated(i, lanes);
      const Vector narrow = Format::Narrow(values);
      const Floats sent = Format::Widen(narrow);
      Store(bytes + i * kWidth, narrow, lanes);
      feedback.Keep(i, values - sent, lanes);
      largest = Max(largest, KeyOf(sent));
    });
    return Largest(largest) < kInfinityKey;
  }

  static bool DecodePart(const uint8_t* const* ranks, size_t count, size_t begin, size_t end,
                         const Target target) {
    Averager average(target);
    ForEachVector(begin, end, [&](size_t i, auto lanes) {
      Floats sums = Format::Widen(Load<Vector>(ranks[0] + i * kWidth, lanes));
      for (size_t rank = 1; rank < count; ++rank) {
        sums += Format::Widen(Load<Vector>(ranks[rank] + i * kWidth, lanes));
      }
      Store(target.values + i, average(sums), lanes);
    });
    return average.finite();
  }
};

}  // namespace GRADWIRE_ISA
}  // namespace gradwire
