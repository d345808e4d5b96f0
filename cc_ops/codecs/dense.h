// Codecs that send every element, each in the same number of bytes.
#pragma once

#include <atomic>
#include <vector>

#include "codecs/feedback.h"
#include "codecs/half.h"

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
    std::atomic<bool> finite{true};
    workers.Split(source.size, [&](size_t, size_t begin, size_t end) {
      if (!EncodePart(Feedback(source), begin, end, bytes)) finite = false;
    });
    return finite;
  }

  bool Decode(std::vector<Reader>* payloads, const Workers& workers,
              const Target& target) const override {
    std::vector<const uint8_t*> ranks;
    for (Reader& payload : *payloads) ranks.push_back(payload.Take(MaxBytes(target.size)));
    std::atomic<bool> finite{true};
    workers.Split(target.size, [&](size_t, size_t begin, size_t end) {
      if (!DecodePart(ranks.data(), ranks.size(), begin, end, target)) finite = false;
    });
    return finite;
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
