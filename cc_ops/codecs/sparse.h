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

inline bool ListSelections(const std::vector<Selection>& ranks, const Target& target) {
  Entries& entries = *target.entries;
  entries.are_given = true;
  for (const Selection& rank : ranks) {
    for (size_t i = 0; i < rank.size(); ++i) {
      entries.indices.push_back(rank.indices[i]);
      entries.values.push_back(rank.values[i] / target.divisor * target.factor);
    }
  }
  return AreFinite(entries.values.data(), entries.values.size());
}

inline bool SumSelections(const std::vector<Selection>& ranks, const Workers& workers,
                          const Target& target) {
  if (target.entries) return ListSelections(ranks, target);
  return workers.All(target.size, [&](size_t begin, size_t end) {
    return SumSelectionsPart(ranks, begin, end, target);
  });
}

// A codec that sends some elements exactly. These methods let a StackedCodec round them instead.
class Sparsifier : public Codec {
 public:
  virtual size_t MaxCount(size_t size) const { return size; }
  virtual size_t ExpectedCount(size_t size) const { return MaxCount(size); }

  // Leaves the other elements in the residual. Returns false as Encode does.
  virtual bool Select(const Source& source, const Workers& workers, Selection* selection) const = 0;

  // The count is a varint here, since with one bit a value the headers matter.
  virtual size_t MaxIndexBytes(size_t size, size_t count) const {
    size_t bytes = 1 + IndexCoding::MaxBytes(size, count);
    for (; count >= 0x80; count >>= 7) ++bytes;
    return bytes;
  }

  virtual void WriteIndices(const Selection& selection, size_t size, Writer* payload) const {
    payload->PutVarint(selection.size());
    IndexCoding(size, selection.size()).Write(selection.indices.data(), payload);
  }

  // With room for the values.
  virtual Selection ReadIndices(Reader* payload, const Target& target) const {
    Selection selection;
    selection.Resize(payload->GetVarint(MaxCount(target.size)));
    IndexCoding(target.size, selection.size()).Read(payload, selection.indices.data());
    return selection;
  }

 protected:
  // `take` is as for PackPart. It also notes in `bitmap` what it has taken.
  template <typename Take>
  static auto Marking(Take take, Bitmap* bitmap) {
    uint8_t* const marks = bitmap->bytes();
    return [=](Floats values, size_t i, Floats* sent) {
      const LaneSet set = take(values, i, sent);
      set.Mark(marks, i);
      return set;
    };
  }

  template <typename Take>
  bool SelectWhere(const Source& source, const Workers& workers, Take take,
                   Selection* selection) const {
    Bitmap bitmap(source.size);
    const size_t most = MaxCount(source.size);
    selection->values.Reserve(most);
    Writer values(reinterpret_cast<uint8_t*>(selection->values.data()), most * sizeof(float));
    if (!PackValues(source, workers, Marking(take, &bitmap), &values)) return false;
    selection->Resize(bitmap.Count());
    bitmap.ToIndices(selection->indices.data());
    return true;
  }
};

class SparseCodec : public Sparsifier {
 public:
  size_t MaxBytes(size_t size) const final { return BytesWith(size, MaxCount(size)); }
  size_t ExpectedBytes(size_t size) const final { return BytesWith(size, ExpectedCount(size)); }

  bool Encode(const Source& source, const Workers& workers, Writer* payload) const override {
    Selection selection;
    if (!Select(source, workers, &selection)) return false;
    payload->Put(static_cast<uint32_t>(selection.size()));
    payload->Put(selection.values.data(), selection.size() * sizeof(float));
    IndexCoding(source.size, selection.size()).Write(selection.indices.data(), payload);
    return true;
  }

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
    if (are_many) {
      std::vector<Bitmap> bitmaps;
      for (Reader& payload : *payloads) {
        bitmaps.push_back(IndexCoding(target.size, counts[bitmaps.size()]).ReadBitmap(&payload));
      }
      return SumMarked(bitmaps, values, workers, target);
    }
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
  static size_t BytesWith(size_t size, size_t count) {
    return sizeof(uint32_t) + count * sizeof(float) + IndexCoding::MaxBytes(size, count);
  }

  // Writes what Encode does, in one pass. `take` is as for PackPart.
  template <typename Take>
  static bool WriteWhere(const Source& source, const Workers& workers, Take take, Writer* payload) {
    uint8_t* const written_count = payload->Take(sizeof(uint32_t));
    Bitmap bitmap(source.size);
    if (!PackValues(source, workers, Marking(take, &bitmap), payload)) return false;
    const size_t count = bitmap.Count();
    StoreUnaligned(written_count, static_cast<uint32_t>(count));
    IndexCoding(source.size, count).Write(bitmap, payload);
    return true;
  }
};

}  // namespace GRADWIRE_ISA
}  // namespace gradwire
