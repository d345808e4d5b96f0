// The codec that quantisers share. Layout: a few float32 scales, then a code for each element in
// bit planes.
//
// A Quantiser is a small value type, made from the codec's parameters, with:
//   codes()                  how many codes there are
//   Fit(source, workers)     sets `scales` for one tensor; false if that is not finite
//   Code(values, i, lanes)   the codes of the vector at element i
//   Value(codes)             what codes stand for, given `scales`
#pragma once

#include <array>
#include <string>
#include <vector>

#include "codecs/averaging.h"
#include "codecs/bit_planes.h"
#include "codecs/feedback.h"

namespace gradwire {
namespace GRADWIRE_ISA {

template <size_t kScales>
struct QuantiserBase {
  static constexpr bool kHasHighByte = false;  // Whether there may be more than 256 codes.
  static constexpr bool kVotes = false;        // Whether the result is the sign of the sum.
  std::array<float, kScales> scales = {};
};

// Decodes the ranks' planes for [begin, end). decoders[rank].Value takes any code of their width.
template <bool kHasHighByte, bool kVotes, typename Decoder>
bool DecodePlanes(const std::vector<Decoder>& decoders, const std::vector<const uint8_t*>& planes,
                  size_t codes, size_t begin, size_t end, const Target& target) {
  const BitPlanes layout(target.size, BitsFor(codes));
  CodeBlock<kHasHighByte> block;
  Ints highest = {};
  const bool finite = TakeTurns(begin, end, decoders.size(), [&](const Turn turn) {
    layout.Read(planes[turn.rank], turn.first, turn.last, &block);
    const Decoder decoder = decoders[turn.rank];
    return AddToBlock<kVotes>(target, turn, [&](size_t i, size_t) __attribute__((always_inline)) {
      const Ints read = block.Get(i - turn.first);
      highest = Max(highest, read);
      return decoder.Value(read);
    });
  });
  if (static_cast<size_t>(Largest(highest)) >= codes) {
    throw DamagedPayload("it has code " + std::to_string(Largest(highest)) + ", and there are " +
                         std::to_string(codes));
  }
  return finite;
}

template <typename Quantiser>
class QuantisingCodec : public Codec {
 public:
  explicit QuantisingCodec(const CodecParams& params) : quantiser_(params) {}

  size_t MaxBytes(size_t size) const override {
    return quantiser_.scales.size() * sizeof(float) + Layout(size).bytes();
  }

  bool Encode(const Source& source, const Workers& workers, Writer* payload) const override {
    Quantiser quantiser = quantiser_;
    if (!quantiser.Fit(source, workers)) return false;
    for (const float scale : quantiser.scales) payload->Put(scale);
    uint8_t* const planes = payload->Take(Layout(source.size).bytes());
    return workers.All(source.size, [&](size_t begin, size_t end) {
      return EncodePart(quantiser, Feedback(source), begin, end, planes);
    });
  }

  bool Decode(std::vector<Reader>* payloads, const Workers& workers,
              const Target& target) const override {
    std::vector<Quantiser> decoders(payloads->size(), quantiser_);
    std::vector<const uint8_t*> planes;
    for (Reader& payload : *payloads) {
      for (float& scale : decoders[planes.size()].scales) scale = payload.Get<float>();
      planes.push_back(payload.Take(Layout(target.size).bytes()));
    }
    return workers.All(target.size, [&](size_t begin, size_t end) {
      return DecodePlanes<Quantiser::kHasHighByte, Quantiser::kVotes>(
          decoders, planes, quantiser_.codes(), begin, end, target);
    });
  }

 private:
  BitPlanes Layout(size_t size) const { return {size, BitsFor(quantiser_.codes())}; }

  bool EncodePart(const Quantiser quantiser, const Feedback feedback, size_t begin, size_t end,
                  uint8_t* planes) const {
    const BitPlanes layout = Layout(feedback.size());
    CodeBlock<Quantiser::kHasHighByte> block;
    Ints largest = {};
    ForEachBlock(begin, end, [&](size_t first, size_t last) {
      ForEachVector(first, last, [&](size_t i, auto lanes) __attribute__((always_inline)) {
        const Floats values = feedback.Compensated(i, lanes);
        const Ints codes = quantiser.Code(values, i, lanes);
        const Floats unsent = values - quantiser.Value(codes);
        block.Set(i - first, codes);
        feedback.Keep(i, unsent, lanes);
        largest = Max(largest, KeyOf(unsent));
      });
      layout.Write(&block, first, last, planes);
    });
    return Largest(largest) < kInfinityKey;
  }

  Quantiser quantiser_;
};

}  // namespace GRADWIRE_ISA
}  // namespace gradwire
