// Error feedback, in the form that lets a codec fuse it into its own pass over a tensor.
#pragma once

#include "codecs/lanes.h"
#include "kernels/codec.h"

namespace gradwire {
namespace GRADWIRE_ISA {

// Loops hold one by value, so that the compiler knows that their stores do not change it.
// Compensating again is cheaper than storing the result, so each pass does.
class Feedback {
 public:
  explicit Feedback(const Source& source) : source_(source) {}

  size_t size() const { return source_.size; }

  GRADWIRE_INLINE Floats Compensated(size_t i, size_t lanes) const {
    return WithResidual(Gradient(i, lanes), i, lanes);
  }

  GRADWIRE_INLINE void Keep(size_t i, Floats unsent, size_t lanes) const {
    if (source_.residual.next) Store(source_.residual.next + i, unsent, lanes);
  }

  // Lets a stretch of pure computation overlap the fetching of a later element.
  GRADWIRE_INLINE void Prefetch(size_t i) const {
    if (i >= source_.size) return;
    __builtin_prefetch(source_.gradient + i);
    if (source_.residual.now) __builtin_prefetch(source_.residual.now + i);
  }

  // For a sparsifier, which sends the lanes in `taken` exactly.
  GRADWIRE_INLINE void KeepAllBut(LaneSet taken, size_t i, Floats values, size_t lanes) const {
    Keep(i, taken.Clear(values), lanes);
  }

  // For an element that was taken, and is then not sent, or not in full.
  void GiveBack(size_t index, float unsent) const {
    if (source_.residual.next) source_.residual.next[index] = unsent;
  }

 protected:
  GRADWIRE_INLINE Floats Gradient(size_t i, size_t lanes) const {
    return source_.gamma * Load<Floats>(source_.gradient + i, lanes);
  }

  GRADWIRE_INLINE Floats WithResidual(Floats values, size_t i, size_t lanes) const {
    if (!source_.residual.now) return values;
    return source_.residual.decay * Load<Floats>(source_.residual.now + i, lanes) + values;
  }

  Source source_;
};

// For a pass that only looks.
inline Source WithoutWrites(Source source) {
  source.residual.next = source.momentum.next = nullptr;
  return source;
}

}  // namespace GRADWIRE_ISA
}  // namespace gradwire
