// Counter-based random numbers: each is a hash of its stream and its position, so no state is
// carried, and neither the vector width nor the number of threads changes them.
#pragma once

#include "codecs/simd.h"
#include "kernels/mixing.h"

namespace gradwire {
namespace GRADWIRE_ISA {

class RandomStream {
 public:
  RandomStream() = default;
  explicit RandomStream(uint64_t stream) : key_(Mix(stream)) {}

  // 32 bits for each element of the vector that starts at element i.
  GRADWIRE_INLINE Words Bits(size_t i) const {
    Words x = reinterpret_cast<Words>(LaneNumbers()) + static_cast<uint32_t>(i + key_);
    x = (x ^ x >> 16) * 0x7feb352du;
    x = (x ^ x >> 15 ^ static_cast<uint32_t>(key_ >> 32)) * 0x846ca68bu;
    return x ^ x >> 16;
  }

  // Multiples of 2^-24 in [0, 1).
  GRADWIRE_INLINE Floats Uniform(size_t i) const {
    return ToFloats(reinterpret_cast<Ints>(Bits(i) >> 8)) * (1.0f / (1 << 24));
  }

  // Number i of a stream of integers, each below its own `limit`.
  size_t Below(size_t limit, size_t i) const {
    return static_cast<size_t>(static_cast<__uint128_t>(Mix(key_ + i)) * limit >> 64);
  }

 private:
  uint64_t key_ = 0;
};

}  // namespace GRADWIRE_ISA
}  // namespace gradwire
