// Error feedback, in the form that lets a codec fuse it into its own pass over a tensor.
#pragma once

#include "codecs/simd.h"
#include "kernels/codec.h"

namespace gradwire {
namespace GRADWIRE_ISA {

// Loops hold one by value, so that the compiler knows that their stores do not change it.
class Feedback {
 public:
  explicit Feedback(const Source& source) : source_(source) {}

  GRADWIRE_INLINE Floats Compensated(size_t i, size_t lanes) const {
    const Floats scaled = source_.gamma * Load<Floats>(source_.gradient + i, lanes);
    if (!source_.residual) return scaled;
    return source_.beta * Load<Floats>(source_.residual + i, lanes) + scaled;
  }

  GRADWIRE_INLINE void Keep(size_t i, Floats unsent, size_t lanes) const {
    if (source_.next_residual) Store(source_.next_residual + i, unsent, lanes);
  }

 private:
  Source source_;
};

}  // namespace GRADWIRE_ISA
}  // namespace gradwire
