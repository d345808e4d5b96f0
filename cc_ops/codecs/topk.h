// Top-k: the k = max(1, floor(ratio * size)) elements of largest magnitude, less any zeros.
#pragma once

#include "codecs/sparse.h"

namespace gradwire {
namespace GRADWIRE_ISA {

// DGC's momentum correction: u = decay * u + gradient takes the gradient's place, and is cleared
// along with the residual wherever an element is sent.
class MomentumFeedback : public Feedback {
 public:
  using Feedback::Feedback;

  GRADWIRE_INLINE Floats Compensated(size_t i, size_t lanes) const {
    return WithResidual(Momentum(i, lanes), i, lanes);
  }

  GRADWIRE_INLINE void KeepAllBut(LaneSet taken, size_t i, Floats values, size_t lanes) const {
    Store(source_.momentum.next + i, taken.Clear(Momentum(i, lanes)), lanes);
    Feedback::KeepAllBut(taken, i, values, lanes);
  }

  void GiveBack(size_t index, float unsent) const {
    source_.momentum.next[index] = Momentum(index, 1)[0];
    Feedback::GiveBack(index, unsent);
  }

 private:
  GRADWIRE_INLINE Floats Momentum(size_t i, size_t lanes) const {
    const Carried& momentum = source_.momentum;
    return momentum.decay * Load<Floats>(momentum.now + i, lanes) + Gradient(i, lanes);
  }
};

// With a momentum in its source, this is DGC.
class TopKCodec : public SparseCodec {
 public:
  explicit TopKCodec(const CodecParams& params) : ratio_(params) {}

  size_t MaxCount(size_t size) const override { return ratio_.Of(size); }

  bool Select(const Source& source, const Workers& workers, Selection* selection) const override {
    const size_t k = MaxCount(source.size);
    *selection = source.momentum.next ? SelectLargest(MomentumFeedback(source), k, workers)
                                      : SelectLargest(Feedback(source), k, workers);
    return LargestKey(selection->values) < kInfinityKey;
  }

 private:
  Ratio ratio_;
};

}  // namespace GRADWIRE_ISA
}  // namespace gradwire
