// A sparsifier whose values pass through a second codec, such as topk+sign. The payload is the
// sparsifier's indices, and then the coder's payload for the values as one tensor.
#pragma once

#include <memory>
#include <utility>
#include <vector>

#include "codecs/sparse.h"
#include "kernels/mixing.h"

namespace gradwire {
namespace GRADWIRE_ISA {

class StackedCodec : public Codec {
 public:
  StackedCodec(std::unique_ptr<Sparsifier> sparsifier, std::unique_ptr<Codec> coder)
      : sparsifier_(std::move(sparsifier)), coder_(std::move(coder)) {}

  size_t MaxBytes(size_t size) const override {
    const size_t count = sparsifier_->MaxCount(size);
    return sparsifier_->MaxIndexBytes(size, count) + coder_->MaxBytes(count);
  }

  size_t ExpectedBytes(size_t size) const override {
    const size_t count = sparsifier_->ExpectedCount(size);
    return sparsifier_->MaxIndexBytes(size, count) + (count ? coder_->ExpectedBytes(count) : 0);
  }

  bool Encode(const Source& source, const Workers& workers, Writer* payload) const override {
    Selection selection;
    if (!sparsifier_->Select(source, workers, &selection)) return false;
    sparsifier_->WriteIndices(selection, source.size, payload);
    const size_t count = selection.size();
    if (count == 0) return true;
    float* const residual = source.residual.next;
    Buffer<float> rounding(count);
    const Source values{selection.values.data(),    count, 1,
                        {nullptr, rounding.data()}, {},    CoderStream(source.stream)};
    if (!coder_->Encode(values, workers, payload)) return false;
    for (size_t i = 0; residual && i < count; ++i) residual[selection.indices[i]] += rounding[i];
    return true;
  }

  bool Decode(std::vector<Reader>* payloads, const Workers& workers,
              const Target& target) const override {
    std::vector<Selection> selections;
    for (Reader& payload : *payloads) {
      selections.push_back(sparsifier_->ReadIndices(&payload, target));
      Buffer<float>& values = selections.back().values;
      if (values.size() == 0) continue;
      std::vector<Reader> one{payload};
      const Target own{values.data(), values.size(), 1, 1, CoderStream(target.stream)};
      if (!coder_->Decode(&one, workers, own)) return false;
      payload = one[0];
    }
    return SumSelections(selections, workers, target);
  }

 private:
  // So that how an element is rounded does not follow from whether it was drawn.
  static uint64_t CoderStream(uint64_t stream) { return Mix(~stream); }

  std::unique_ptr<Sparsifier> sparsifier_;
  std::unique_ptr<Codec> coder_;
};

}  // namespace GRADWIRE_ISA
}  // namespace gradwire
