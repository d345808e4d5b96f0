// The payload that sparsifiers share: the count as uint32, the float32 values, and their indices.
#pragma once

#include <algorithm>
#include <vector>

#include "codecs/index_coding.h"
#include "codecs/marked.h"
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
  ForEachBlock(begin, end, [&](size_t first, size_t last) {
    ForEachVector(first, last, [&](size_t i, auto lanes) { Store(out + i, Floats{}, lanes); });
    size_t count = 0;
    for (size_t rank = 0; rank < ranks.size(); ++rank) {
      const uint32_t* const indices = ranks[rank].indices.data();
      const float* const values = ranks[rank].values.data();
      size_t i = next[rank];
      for (const size_t size = ranks[rank].size(); i < size && indices[i] < last; ++i) {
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
  });
  return average.finite();
}

inline bool SumSelections(const std::vector<Selection>& ranks, const Workers& workers,
                          const Target& target) {
  return workers.All(target.size, [&](size_t begin, size_t end) {
    return SumSelectionsPart(ranks, begin, end, target);
  });
}

class SparseCodec : public Codec {
 public:
  size_t MaxBytes(size_t size) const final { return BytesWith(size, MaxCount(size)); }

  bool Decode(std::vector<Reader>* payloads, const Workers& workers,
              const Target& target) const final {
    const size_t ranks = payloads->size();
    std::vector<size_t> counts;
    std::vector<const uint8_t*> values;
    bool are_many = true;
    for (Reader& payload : *payloads) {
      counts.push_back(payload.GetCount(MaxCount(target.size)));
      values.push_back(payload.Take(counts.back() * sizeof(float)));
      are_many &= counts.back() > target.size / 16;
    }
    if (are_many) return SumMarked(payloads, counts, values, workers, target);
    std::vector<Selection> selections(ranks);
    for (size_t rank = 0; rank < ranks; ++rank) {
      selections[rank].Resize(counts[rank]);
      std::memcpy(selections[rank].values.data(), values[rank], counts[rank] * sizeof(float));
      IndexCoding(target.size, counts[rank])
          .Read(&(*payloads)[rank], selections[rank].indices.data());
    }
    return SumSelections(selections, workers, target);
  }

 protected:
  virtual size_t MaxCount(size_t size) const { return size; }

  static size_t BytesWith(size_t size, size_t count) {
    return sizeof(uint32_t) + count * sizeof(float) + IndexCoding::MaxBytes(size, count);
  }

  // Returns false, for an overflow, if the selection is not finite.
  static bool Write(const Selection& selection, size_t size, Writer* payload) {
    if (LargestKey(selection.values) >= kInfinityKey) return false;
    payload->Put(static_cast<uint32_t>(selection.size()));
    payload->Put(selection.values.data(), selection.size() * sizeof(float));
    IndexCoding(size, selection.size()).Write(selection.indices.data(), payload);
    return true;
  }

  // Selects and writes in one pass. `take` is as for PackPart.
  template <typename Take>
  static bool WriteWhere(const Source& source, const Workers& workers, Take take, Writer* payload) {
    uint8_t* const written_count = payload->Take(sizeof(uint32_t));
    Bitmap bitmap(source.size);
    uint8_t* const marks = bitmap.bytes();
    const auto take_and_mark = [=](Floats values, size_t i, Floats* sent) {
      const LaneSet set = take(values, i, sent);
      set.Mark(marks, i);
      return set;
    };
    if (!PackValues(source, workers, take_and_mark, payload)) return false;
    const size_t count = bitmap.Count();
    StoreUnaligned(written_count, static_cast<uint32_t>(count));
    IndexCoding(source.size, count).Write(bitmap, payload);
    return true;
  }

 private:
  static bool SumMarked(std::vector<Reader>* payloads, const std::vector<size_t>& counts,
                        const std::vector<const uint8_t*>& values, const Workers& workers,
                        const Target& target) {
    const size_t ranks = payloads->size();
    std::vector<Bitmap> bitmaps;
    for (Reader& payload : *payloads) {
      bitmaps.push_back(IndexCoding(target.size, counts[bitmaps.size()]).ReadBitmap(&payload));
    }
    return workers.All(target.size, [&](size_t begin, size_t end) {
      std::vector<MarkedReader> readers;
      for (size_t rank = 0; rank < ranks; ++rank) {
        readers.emplace_back(bitmaps[rank], values[rank], begin);
      }
      bool finite = true;
      ForEachBlock(begin, end, [&](size_t first, size_t last) {
        for (size_t rank = 0; rank < ranks; ++rank) {
          finite &= readers[rank].AddTo(target, first, last, rank, ranks);
        }
      });
      return finite;
    });
  }
};

}  // namespace GRADWIRE_ISA
}  // namespace gradwire
