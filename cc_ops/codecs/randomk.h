// A uniform subset of k = max(1, floor(ratio * size)) elements. All ranks draw the same one, so
// the payload is the float32 values alone, and payloads can be added up.
#pragma once

#include "codecs/random.h"
#include "codecs/sparse.h"

namespace gradwire {
namespace GRADWIRE_ISA {

class RandomKCodec : public Sparsifier {
 public:
  explicit RandomKCodec(const CodecParams& params) : ratio_(params) {}

  size_t MaxBytes(size_t size) const override { return ratio_.Of(size) * sizeof(float); }

  bool Encode(const Source& source, const Workers& workers, Writer* payload) const override {
    const Bitmap subset = Draw(source.size, source.stream);
    return PackValues(source, workers, Within{subset.bytes()}, payload);
  }

  bool Decode(std::vector<Reader>* payloads, const Workers& workers,
              const Target& target) const override {
    // The values are added up first, so that they are spread out only once.
    const size_t k = ratio_.Of(target.size);
    Buffer<float> sums(k);
    std::fill_n(sums.data(), k, 0.0f);
    for (Reader& payload : *payloads) {
      const uint8_t* const values = payload.Take(MaxBytes(target.size));
      ForEachVector(0, k, [&](size_t i, auto lanes) {
        const Floats more = Load<Floats>(values + i * sizeof(float), lanes);
        Store(sums.data() + i, Load<Floats>(sums.data() + i, lanes) + more, lanes);
      });
    }
    std::vector<Bitmap> subset;
    subset.push_back(Draw(target.size, target.stream));
    return SumMarked(subset, {reinterpret_cast<const uint8_t*>(sums.data())}, workers, target);
  }

  size_t MaxCount(size_t size) const override { return ratio_.Of(size); }

  bool Select(const Source& source, const Workers& workers, Selection* selection) const override {
    const Bitmap subset = Draw(source.size, source.stream);
    return SelectWhere(source, workers, Within{subset.bytes()}, selection);
  }

  size_t MaxIndexBytes(size_t, size_t) const override { return 0; }
  void WriteIndices(const Selection&, size_t, Writer*) const override {}

  Selection ReadIndices(Reader*, const Target& target) const override {
    Selection selection;
    selection.Resize(MaxCount(target.size));
    Draw(target.size, target.stream).ToIndices(selection.indices.data());
    return selection;
  }

 private:
  struct Within {
    GRADWIRE_INLINE LaneSet operator()(Floats, size_t i, Floats*) const {
      return LaneSet::At(marks, i);
    }
    const uint8_t* marks;
  };

  // Floyd's algorithm: k draws, none of them wasted.
  Bitmap Draw(size_t size, uint64_t stream) const {
    const RandomStream random(stream);
    Bitmap subset(size);
    for (size_t top = size - ratio_.Of(size); top < size; ++top) {
      const size_t drawn = random.Below(top + 1, top);
      subset.Add(subset.Has(drawn) ? top : drawn);
    }
    return subset;
  }

  Ratio ratio_;
};

}  // namespace GRADWIRE_ISA
}  // namespace gradwire
