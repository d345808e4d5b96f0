// SketchML's bucketing: each element is replaced by the mean of its bucket.
//
// There are min(quantiles, size) buckets of about equal population, whose edges are the quantiles
// of a sample. Layout: each bucket's mean as float32, then each element's bucket in bit planes.
#pragma once

#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>
#include <vector>

#include "codecs/quantising.h"

namespace gradwire {
namespace GRADWIRE_ISA {

// Lookup reads past the end of a table that is smaller than this.
constexpr size_t kTablePadding = 32;

// The edges as a complete binary tree in which node j has children 2j and 2j + 1, so that each
// level is one small table.
inline std::vector<float> SearchTree(const std::vector<float>& edges, unsigned depth) {
  std::vector<float> tree((size_t{1} << depth) + kTablePadding,
                          std::numeric_limits<float>::infinity());
  for (unsigned level = 0; level < depth; ++level) {
    for (size_t place = 0; place < size_t{1} << level; ++place) {
      const size_t edge = ((2 * place + 1) << (depth - 1 - level)) - 1;
      if (edge < edges.size()) tree[(size_t{1} << level) + place] = edges[edge];
    }
  }
  return tree;
}

// For each of a block's `count` values, how many edges are below it. Both arrays have room for a
// whole number of vectors.
//
// Each lookup waits for the one before, so the block descends the tree one level at a time.
inline void CountEdgesBelow(const float* __restrict tree, unsigned depth, const float* values,
                            size_t count, int32_t* __restrict places) {
  const auto descend = [&](auto nodes) __attribute__((always_inline)) {
    const float* const level = tree + nodes;
    for (size_t i = 0; i < count; i += kLanes) {
      const Ints place = nodes == 1 ? Ints{} : Load<Ints>(places + i, kLanes);
      const Floats edges = nodes == 1 ? Floats{} + *level : Lookup(level, nodes, place);
      const Ints left = place + place;
      Store(places + i, edges < Load<Floats>(values + i, kLanes) ? left + 1 : left, kLanes);
    }
  };
  for (size_t nodes = 1; nodes < size_t{1} << depth; nodes *= 2) {
    // The same call, so that the compiler chooses the kind of lookup outside the loop.
    if (nodes == 1) {
      descend(std::integral_constant<size_t, 1>());
    } else if (nodes <= 8) {
      descend(nodes);
    } else if (nodes == 16) {
      descend(std::integral_constant<size_t, 16>());
    } else if (nodes == 32) {
      descend(std::integral_constant<size_t, 32>());
    } else {
      descend(nodes);
    }
  }
}

// A radix sort, which on a few thousand values is several times faster than std::sort.
inline void SortFloats(std::vector<float>* values) {
  const auto digit = [](float value, unsigned shift) {
    const auto bits = LoadUnaligned<uint32_t>(&value);
    return (bits ^ (-(bits >> 31) | 0x80000000u)) >> shift & 255;
  };
  uint32_t starts[4][257] = {};
  for (const float value : *values) {
#pragma GCC unroll 4
    for (unsigned pass = 0; pass < 4; ++pass) ++starts[pass][digit(value, 8 * pass) + 1];
  }
  std::vector<float> sorted(values->size());
  for (unsigned pass = 0; pass < 4; ++pass) {
    std::partial_sum(starts[pass], starts[pass] + 257, starts[pass]);
    for (const float value : *values) sorted[starts[pass][digit(value, 8 * pass)]++] = value;
    values->swap(sorted);
  }
}

template <bool kHasHighByte>
class SketchCodec : public Codec {
 public:
  explicit SketchCodec(const CodecParams& params)
      : quantiles_(static_cast<size_t>(Param(params, "quantiles", 2, kHasHighByte ? 4096 : 256))) {}

  size_t MaxBytes(size_t size) const override {
    return Buckets(size) * sizeof(float) + Layout(size).bytes();
  }

  bool Encode(const Source& source, const Workers& workers, Writer* payload) const override {
    const size_t buckets = Buckets(source.size);
    const std::vector<float> tree = SearchTree(Edges(source), BitsFor(buckets));
    uint8_t* const written_means = payload->Take(buckets * sizeof(float));
    uint8_t* const planes = payload->Take(Layout(source.size).bytes());
    const auto stripes = workers.ByStripe(source.size, [&](size_t begin, size_t end) {
      return Assign(Feedback(source), tree.data(), begin, end, planes);
    });
    std::vector<float> means = MeansTable(buckets);
    for (size_t bucket = 0; bucket < buckets; ++bucket) {
      Tally tally = {};
      for (const auto& stripe : stripes) tally += stripe[bucket];
      if (!std::isfinite(tally[0])) return false;
      means[bucket] = static_cast<float>(tally[0] / std::max(1.0, tally[1]));
    }
    std::memcpy(written_means, means.data(), buckets * sizeof(float));
    const Means decoder{means.data(), size_t{1} << BitsFor(buckets)};
    return !source.residual.next || workers.All(source.size, [&](size_t begin, size_t end) {
      return KeepErrors(Feedback(source), decoder, begin, end, planes);
    });
  }

  bool Decode(std::vector<Reader>* payloads, const Workers& workers,
              const Target& target) const override {
    const size_t buckets = Buckets(target.size), bytes = buckets * sizeof(float);
    std::vector<std::vector<float>> tables(payloads->size(), MeansTable(buckets));
    std::vector<Means> decoders;
    std::vector<const uint8_t*> planes;
    for (Reader& payload : *payloads) {
      float* const table = tables[decoders.size()].data();
      std::memcpy(table, payload.Take(bytes), bytes);
      decoders.push_back({table, size_t{1} << BitsFor(buckets)});
      planes.push_back(payload.Take(Layout(target.size).bytes()));
    }
    return workers.All(target.size, [&](size_t begin, size_t end) {
      return DecodePlanes<kHasHighByte, false>(decoders, planes, buckets, begin, end, target);
    });
  }

 private:
  // A bucket's sum and count, side by side so that one instruction adds to both.
  typedef double Tally __attribute__((vector_size(16)));

  struct Means {
    GRADWIRE_INLINE Floats Value(Ints codes) const { return Lookup(table, size, codes); }
    const float* table;
    size_t size;
  };

  size_t Buckets(size_t size) const { return std::min(quantiles_, size); }
  BitPlanes Layout(size_t size) const { return {size, BitsFor(Buckets(size))}; }

  static std::vector<float> MeansTable(size_t buckets) {
    return std::vector<float>((size_t{1} << BitsFor(buckets)) + kTablePadding);
  }

  // From every element if there are at most 64 for each bucket; or else from 16 to 256 for each.
  std::vector<float> Edges(const Source& source) const {
    const size_t size = source.size, buckets = Buckets(size);
    const size_t count =
        size <= 64 * buckets ? size : std::min(std::max(size / 16, 16 * buckets), 256 * buckets);
    const Feedback feedback(source);
    const uint64_t stretch = (uint64_t{size} << 32) / count;  // With 32 bits of fraction.
    std::vector<float> sample(count);
    for (size_t i = 0; i < count; ++i) {
      // Multiples of the golden ratio keep the sample out of step with a matrix's rows.
      const uint64_t offset = static_cast<uint32_t>(i * 0x9e3779b9u) * (stretch >> 32);
      sample[i] = feedback.Compensated((i * stretch + offset) >> 32, 1)[0];
    }
    SortFloats(&sample);
    std::vector<float> edges;
    for (size_t edge = 1; edge < buckets; ++edge) {
      edges.push_back(sample[edge * count / buckets - 1]);
    }
    return edges;
  }

  std::vector<Tally> Assign(const Feedback feedback, const float* tree, size_t begin, size_t end,
                            uint8_t* planes) const {
    const unsigned depth = BitsFor(Buckets(feedback.size()));
    std::vector<Tally> tallies(size_t{1} << depth);
    Tally* const tally = tallies.data();
    CodeBlock<kHasHighByte> block;
    alignas(64) float values[kBlock];
    alignas(64) int32_t buckets[kBlock];
    ForEachBlock(begin, end, [&](size_t first, size_t last) {
      const size_t count = last - first;
      ForEachVector(first, last, [&](size_t i, auto lanes) __attribute__((always_inline)) {
        Store(values + i - first, feedback.Compensated(i, lanes), kLanes);
      });
      CountEdgesBelow(tree, depth, values, count, buckets);
      ForEachVector(0, count, [&](size_t i, auto lanes) __attribute__((always_inline)) {
        feedback.Prefetch(last + i);
        block.Set(i, Load<Ints>(buckets + i, kLanes));
        const size_t count_here = lanes;
#pragma GCC unroll 16
        for (size_t lane = 0; lane < count_here; ++lane) {
          tally[buckets[i + lane]] += Tally{values[i + lane], 1};
        }
      });
      Layout(feedback.size()).Write(&block, first, last, planes);
    });
    return tallies;
  }

  bool KeepErrors(const Feedback feedback, const Means means, size_t begin, size_t end,
                  const uint8_t* planes) const {
    CodeBlock<kHasHighByte> block;
    Ints largest = {};
    ForEachBlock(begin, end, [&](size_t first, size_t last) {
      Layout(feedback.size()).Read(planes, first, last, &block);
      ForEachVector(first, last, [&](size_t i, auto lanes) __attribute__((always_inline)) {
        const Floats unsent = feedback.Compensated(i, lanes) - means.Value(block.Get(i - first));
        feedback.Keep(i, unsent, lanes);
        largest = Max(largest, KeyOf(unsent));
      });
    });
    return Largest(largest) < kInfinityKey;
  }

  size_t quantiles_;
};

}  // namespace GRADWIRE_ISA
}  // namespace gradwire
