// IEEE 754 half precision, rounding to nearest and ties to even.
#pragma once

#include "codecs/simd.h"

namespace gradwire {
namespace GRADWIRE_ISA {

#if defined(__AVX512F__)

GRADWIRE_INLINE Halves ToHalves(Floats values) {
  return reinterpret_cast<Halves>(_mm512_maskz_cvtps_ph(0xffff, values, _MM_FROUND_TO_NEAREST_INT));
}
GRADWIRE_INLINE Floats FromHalves(Halves halves) {
  return _mm512_maskz_cvtph_ps(0xffff, reinterpret_cast<__m256i>(halves));
}

#elif defined(__AVX2__)

GRADWIRE_INLINE Halves ToHalves(Floats values) {
  return reinterpret_cast<Halves>(_mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
}
GRADWIRE_INLINE Floats FromHalves(Halves halves) {
  return _mm256_cvtph_ps(reinterpret_cast<__m128i>(halves));
}

#else

constexpr int32_t kExponentGap = (127 - 15) << 23;  // Between the biases of float and half.
constexpr int32_t kHalfInfinity = 0x7c00;
constexpr int32_t kSmallestNormalHalf = 0x400;

// Floats in [0.5, 1) are 2^-24 apart, like subnormal halves, so adding 0.5 rounds to those.
constexpr float kSubnormalOffset = 0.5f;

GRADWIRE_INLINE Halves ToHalves(Floats values) {
  const Ints keys = KeyOf(values);
  const Ints finite = keys < kInfinityKey ? keys : kInfinityKey;
  const Ints normal = (finite - kExponentGap + 0xfff + (finite >> 13 & 1)) >> 13;
  const Ints subnormal =
      KeyOf(reinterpret_cast<Floats>(keys) + kSubnormalOffset) - KeyOf(kSubnormalOffset);
  Ints bits = normal < kSmallestNormalHalf ? subnormal : normal;
  bits = bits < kHalfInfinity ? bits : kHalfInfinity;
  bits |= reinterpret_cast<Ints>(values) >> 16 & 0x8000;
  Halves halves = {};
  for (size_t lane = 0; lane < kLanes; ++lane) halves[lane] = static_cast<uint16_t>(bits[lane]);
  return halves;
}

GRADWIRE_INLINE Floats FromHalves(Halves halves) {
  Ints bits = {};
  for (size_t lane = 0; lane < kLanes; ++lane) bits[lane] = halves[lane];
  const Ints magnitude = bits & 0x7fff;
  const Ints subnormal =
      KeyOf(reinterpret_cast<Floats>(magnitude + KeyOf(kSubnormalOffset)) - kSubnormalOffset);
  Ints keys = magnitude < kSmallestNormalHalf ? subnormal : (magnitude << 13) + kExponentGap;
  keys = magnitude < kHalfInfinity ? keys : kInfinityKey;
  const Floats values = reinterpret_cast<Floats>(keys);
  return bits > magnitude ? -values : values;
}

#endif

}  // namespace GRADWIRE_ISA
}  // namespace gradwire
