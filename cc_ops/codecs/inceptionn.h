// INCEPTIONN: each element in as few bytes as keep its error below a bound.
//
// The step is the largest power of two that does not exceed the bound, or 1. An element's tag is 0
// if its magnitude is below the step, and it is dropped. Otherwise it is rounded to a multiple of
// the step: tag 1 stores that multiple as int8, and tag 2 as int16. Tag 3 keeps the float32, for a
// magnitude of 1 or more, or a multiple beyond int16.
// Layout: the tags in two bit planes; then, for each block of 2048 elements, its int8 values, its
// int16 values and its float32 values.
#pragma once

#include <cmath>
#include <vector>

#include "codecs/averaging.h"
#include "codecs/bit_planes.h"
#include "codecs/feedback.h"

namespace gradwire {
namespace GRADWIRE_ISA {

class InceptionnCodec : public Codec {
 public:
  explicit InceptionnCodec(const CodecParams& params)
      : step_(
            std::ldexp(1.0f, std::min(0, std::ilogb(Param(params, "error_bound", 1e-30, 1e30))))) {}

  size_t MaxBytes(size_t size) const override { return Tags(size).bytes() + size * sizeof(float); }
  size_t ExpectedBytes(size_t size) const override { return Tags(size).bytes(); }

  bool Encode(const Source& source, const Workers& workers, Writer* payload) const override {
    uint8_t* const tags = payload->Take(Tags(source.size).bytes());
    return AppendInParts(source.size, workers, payload,
                         [&](size_t begin, size_t end, Writer* values) {
                           return EncodePart(Feedback(source), begin, end, tags, values);
                         });
  }

  bool Decode(std::vector<Reader>* payloads, const Workers& workers,
              const Target& target) const override {
    std::vector<const uint8_t*> tags;
    std::vector<std::vector<Stored>> blocks(payloads->size());
    for (Reader& payload : *payloads) {
      std::vector<Stored>& stored = blocks[tags.size()];
      tags.push_back(payload.Take(Tags(target.size).bytes()));
      ForEachBlock(0, target.size, [&](size_t first, size_t last) {
        stored.push_back(Locate(tags.back(), target.size, first, last, &payload));
      });
    }
    return workers.All(target.size, [&](size_t begin, size_t end) {
      return TakeTurns(begin, end, tags.size(), [&](const Turn turn) {
        return AddBlock(tags[turn.rank], blocks[turn.rank][turn.first / kBlock], turn, target);
      });
    });
  }

 private:
  // One block's values: a list for each of the tags 1 to 3.
  struct Stored {
    const uint8_t* bytes[3];
    size_t counts[3];
  };

  // The same as 32-bit lanes, with room to read or write a vector past the end.
  struct Lists {
    alignas(64) int32_t of[3][kBlock + kLanes];
  };

  static BitPlanes Tags(size_t size) { return {size, 2}; }

  bool EncodePart(const Feedback feedback, size_t begin, size_t end, uint8_t* planes,
                  Writer* payload) const {
    const float step = step_, per_step = 1 / step_;
    CodeBlock<false> block;
    Lists lists;
    Ints largest = {};
    ForEachBlock(begin, end, [&](size_t first, size_t last) {
      size_t counts[3] = {};
      ForEachVector(first, last, [&](size_t i, auto lanes) __attribute__((always_inline)) {
        const Floats values = feedback.Compensated(i, lanes), magnitudes = Abs(values);
        const Floats steps = Min(magnitudes * per_step + 0.5f, Floats{} + 32768);
        const Ints multiples = Truncate(WithSignOf(values, steps));
        Ints tags = steps < 128 ? Ints{} + 1 : Ints{} + 2;
        tags = magnitudes < step ? Ints{} : tags;
        tags = Max(magnitudes, steps * (1.0f / 32768)) < 1 ? tags : Ints{} + 3;
        block.Set(i - first, tags);
#pragma GCC unroll 3
        for (int32_t list = 0; list < 3; ++list) {
          const LaneSet members = LaneSet::Where(tags == list + 1);
          if (list > 0 && members.size() == 0) continue;
          members.Pack(list == 2 ? reinterpret_cast<Ints>(values) : multiples,
                       lists.of[list] + counts[list]);
          counts[list] += members.size();
        }
        const Floats sent = tags == 3 ? values : ToFloats(tags == 0 ? Ints{} : multiples) * step;
        feedback.Keep(i, values - sent, lanes);
        largest = Max(largest, KeyOf(values));
      });
      Tags(feedback.size()).Write(&block, first, last, planes);
      WriteLists(lists, counts, payload);
    });
    return Largest(largest) < kInfinityKey;
  }

  static void WriteLists(const Lists& lists, const size_t* counts, Writer* payload) {
    uint8_t bytes[kBlock];
    ForEachVector(0, counts[0], [&](size_t i, auto lanes) {
      StoreBytes(bytes + i, Load<Ints>(lists.of[0] + i, lanes));
    });
    payload->Put(bytes, counts[0]);
    uint8_t* const shorts = payload->Take(counts[1] * sizeof(int16_t));
    for (size_t i = 0; i < counts[1]; ++i) {
      StoreUnaligned(shorts + i * sizeof(int16_t), static_cast<int16_t>(lists.of[1][i]));
    }
    payload->Put(lists.of[2], counts[2] * sizeof(float));
  }

  // Counts a block's tags, which say how many bytes it has.
  static Stored Locate(const uint8_t* planes, size_t size, size_t first, size_t last,
                       Reader* payload) {
    uint64_t low[kBlock / 64] = {}, high[kBlock / 64] = {};
    std::memcpy(low, planes + first / 8, BytesFor(last - first));
    std::memcpy(high, planes + BytesFor(size) + first / 8, BytesFor(last - first));
    const size_t last_word = (last - first - 1) / 64, used = (last - first) % 64;
    if (used > 0 && (low[last_word] | high[last_word]) >> used != 0) {
      throw DamagedPayload("it has tags for elements past the end of a tensor");
    }
    Stored stored = {};
    for (size_t word = 0; word <= last_word; ++word) {
      stored.counts[0] += OnesIn(low[word] & ~high[word]);
      stored.counts[1] += OnesIn(~low[word] & high[word]);
      stored.counts[2] += OnesIn(low[word] & high[word]);
    }
    for (size_t list = 0; list < 3; ++list) {
      stored.bytes[list] = payload->Take(stored.counts[list] << list);
    }
    return stored;
  }

  bool AddBlock(const uint8_t* planes, const Stored& stored, const Turn turn,
                const Target& target) const {
    Lists lists;
    uint8_t bytes[kBlock + kLanes];
    std::memcpy(bytes, stored.bytes[0], stored.counts[0]);
    std::memset(bytes + stored.counts[0], 0, kLanes);
    for (size_t i = 0; i < stored.counts[0]; i += kLanes) {
      Store(lists.of[0] + i, (LoadBytes(bytes + i) ^ 128) - 128, kLanes);
    }
    for (size_t i = 0; i < stored.counts[1]; ++i) {
      lists.of[1][i] = LoadUnaligned<int16_t>(stored.bytes[1] + i * sizeof(int16_t));
    }
    std::memcpy(lists.of[2], stored.bytes[2], stored.counts[2] * sizeof(float));

    CodeBlock<false> block;
    Tags(target.size).Read(planes, turn.first, turn.last, &block);
    const int32_t* next[3] = {lists.of[0], lists.of[1], lists.of[2]};
    const float step = step_;
    const auto value_at = [&](size_t i, size_t) __attribute__((always_inline)) {
      const Ints tags = block.Get(i - turn.first);
      Ints taken[3] = {};
#pragma GCC unroll 3
      for (int32_t list = 0; list < 3; ++list) {
        if (stored.counts[list] == 0) continue;
        const LaneSet members = LaneSet::Where(tags == list + 1);
        taken[list] = members.Unpack<Ints>(next[list]);
        next[list] += members.size();
      }
      return ToFloats(taken[0] | taken[1]) * step + reinterpret_cast<Floats>(taken[2]);
    };
    return AddToBlock(target, turn, value_at);
  }

  float step_;
};

}  // namespace GRADWIRE_ISA
}  // namespace gradwire
