// The payload that sparsifiers share: a varint count, the coded indices, and the float32 values.
#pragma once

#include <algorithm>
#include <atomic>
#include <vector>

#include "codecs/dense.h"
#include "codecs/index_coding.h"
#include "codecs/selection.h"

namespace gradwire {
namespace GRADWIRE_ISA {

// Adds up the ranks' selections block by block, touching each element of the target once and each
// selected one a few times.
inline bool SumSelectionsPart(const std::vector<Selection>& ranks, size_t begin, size_t end,
                              const Target target) {
  std::vector<size_t> next;
  for (const Selection& rank : ranks) {
    const uint32_t* indices = rank.indices.data();
    next.push_back(
        static_cast<size_t>(std::lower_bound(indices, indices + rank.size(), begin) - indices));
  }
  Averager average(target);
  Buffer<uint32_t> touched(ranks.size() * std::min(kBlock, end - begin));
  Buffer<float> sums(touched.size());
  float* const out = target.values;
  for (size_t block = begin; block < end; block += kBlock) {
    const size_t block_end = std::min(end, block + kBlock);
    ForEachVector(block, block_end, [&](size_t i, auto lanes) { Store(out + i, Floats{}, lanes); });
    size_t count = 0;
    for (size_t rank = 0; rank < ranks.size(); ++rank) {
      const uint32_t* const indices = ranks[rank].indices.data();
      const float* const values = ranks[rank].values.data();
      size_t i = next[rank];
      for (const size_t size = ranks[rank].size(); i < size && indices[i] < block_end; ++i) {
        out[indices[i]] += values[i];
        touched[count++] = indices[i];
      }
      next[rank] = i;
    }
    // All sums are read before any is replaced, as several ranks may have sent one index.
    for (size_t i = 0; i < count; ++i) sums[i] = out[touched[i]];
    ForEachVector(0, count, [&](size_t i, auto lanes) {
      Store(sums.data() + i, average(Load<Floats>(sums.data() + i, lanes)), lanes);
    });
    for (size_t i = 0; i < count; ++i) out[touched[i]] = sums[i];
  }
  return average.finite();
}

class SparseCodec : public Codec {
 public:
  size_t MaxBytes(size_t size) const final {
    const size_t count = MaxCount(size);
    return VarintBytes(count) + IndexCoding::MaxBytes(size, count) + count * sizeof(float);
  }

  bool Encode(const Source& source, const Workers& workers, Writer* payload) const final {
    const Selection selection = Select(source, workers);
    if (LargestKey(selection.values) >= kInfinityKey) return false;
    const size_t count = selection.size();
    payload->PutVarint(count);
    IndexCoding(source.size, count).Write(selection.indices.data(), payload);
    std::memcpy(payload->Take(count * sizeof(float)), selection.values.data(),
                count * sizeof(float));
    return true;
  }

  bool Decode(std::vector<Reader>* payloads, const Workers& workers,
              const Target& target) const final {
    std::vector<Selection> ranks;
    for (Reader& payload : *payloads) ranks.push_back(Read(&payload, target.size));
    std::atomic<bool> finite{true};
    workers.Split(target.size, [&](size_t, size_t begin, size_t end) {
      if (!SumSelectionsPart(ranks, begin, end, target)) finite = false;
    });
    return finite;
  }

 protected:
  virtual size_t MaxCount(size_t size) const = 0;

  // Writes the residual too. If the source has an Inf or NaN, so must the selection.
  virtual Selection Select(const Source& source, const Workers& workers) const = 0;

 private:
  Selection Read(Reader* payload, size_t size) const {
    const size_t count = payload->GetCount(MaxCount(size));
    Selection selection;
    selection.Resize(count);
    IndexCoding(size, count).Read(payload, selection.indices.data());
    std::memcpy(selection.values.data(), payload->Take(count * sizeof(float)),
                count * sizeof(float));
    return selection;
  }
};

}  // namespace GRADWIRE_ISA
}  // namespace gradwire
