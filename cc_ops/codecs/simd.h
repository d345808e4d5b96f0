// Vectors of the width that this build's instruction set has.
//
// The codecs are written once against this file and compiled into one namespace for each
// instruction set. Only what the compiler's vector extensions cannot say is spelt out three times.
#pragma once

#include <immintrin.h>

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <type_traits>

#include "kernels/bytes.h"
#include "kernels/workers.h"

#define GRADWIRE_INLINE inline __attribute__((always_inline))

namespace gradwire {
namespace GRADWIRE_ISA {

#if defined(__AVX512F__)
constexpr size_t kLanes = 16;
#elif defined(__AVX2__)
constexpr size_t kLanes = 8;
#else
constexpr size_t kLanes = 4;
#endif

typedef float Floats __attribute__((vector_size(4 * kLanes)));
typedef int32_t Ints __attribute__((vector_size(4 * kLanes)));
typedef uint32_t Words __attribute__((vector_size(4 * kLanes)));
typedef uint16_t Halves __attribute__((vector_size(2 * kLanes)));

// A float's bits without the sign. They order like its magnitude, with Inf and NaN on top.
using Key = int32_t;
constexpr Key kInfinityKey = 0x7f800000;

GRADWIRE_INLINE Key KeyOf(float value) { return LoadUnaligned<Key>(&value) & 0x7fffffff; }
GRADWIRE_INLINE float MagnitudeOf(Key key) { return LoadUnaligned<float>(&key); }
GRADWIRE_INLINE Ints KeyOf(Floats values) { return reinterpret_cast<Ints>(values) & 0x7fffffff; }

GRADWIRE_INLINE Ints Max(Ints a, Ints b) { return a > b ? a : b; }

GRADWIRE_INLINE Key Largest(Ints keys) {
  Key largest = keys[0];
  for (size_t lane = 1; lane < kLanes; ++lane)
    largest = keys[lane] > largest ? keys[lane] : largest;
  return largest;
}

GRADWIRE_INLINE size_t OnesIn(uint64_t word) {
  return static_cast<size_t>(__builtin_popcountll(word));
}

GRADWIRE_INLINE Ints LaneNumbers() {
#if defined(__AVX512F__)
  return Ints{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
#elif defined(__AVX2__)
  return Ints{0, 1, 2, 3, 4, 5, 6, 7};
#else
  return Ints{0, 1, 2, 3};
#endif
}

// Loads `lanes` elements; the other lanes are zero.
template <typename Vector>
GRADWIRE_INLINE Vector Load(const void* source, size_t lanes) {
  Vector vector = {};
  std::memcpy(&vector, source, lanes * (sizeof vector / kLanes));
  return vector;
}

template <typename Vector>
GRADWIRE_INLINE void Store(void* target, Vector vector, size_t lanes) {
  std::memcpy(target, &vector, lanes * (sizeof vector / kLanes));
}

// Calls body(index, lanes) over [begin, end). A body that takes `auto lanes` is compiled twice,
// so that whole vectors pay nothing for the last, partial one.
template <typename Body>
GRADWIRE_INLINE void ForEachVector(size_t begin, size_t end, Body body) {
  size_t i = begin;
  for (; i + kLanes <= end; i += kLanes) body(i, std::integral_constant<size_t, kLanes>());
  if (i < end) body(i, end - i);
}

// Calls body(begin, end) for each block of [begin, end).
template <typename Body>
GRADWIRE_INLINE void ForEachBlock(size_t begin, size_t end, Body body) {
  for (size_t block = begin; block < end; block += kBlock) {
    body(block, end - block < kBlock ? end : block + kBlock);
  }
}

// True in the first `lanes` lanes.
GRADWIRE_INLINE Ints FirstLanes(size_t lanes) {
  return lanes == kLanes ? Ints{} - 1 : LaneNumbers() < static_cast<int32_t>(lanes);
}

GRADWIRE_INLINE Floats Abs(Floats values) { return reinterpret_cast<Floats>(KeyOf(values)); }
GRADWIRE_INLINE Floats Min(Floats a, Floats b) { return a < b ? a : b; }
GRADWIRE_INLINE Floats Max(Floats a, Floats b) { return a > b ? a : b; }

GRADWIRE_INLINE Floats WithSignOf(Floats signs, Floats magnitudes) {
  const Ints sign_bits = reinterpret_cast<Ints>(signs) ^ KeyOf(signs);
  return reinterpret_cast<Floats>(reinterpret_cast<Ints>(magnitudes) | sign_bits);
}

// Truncate rounds towards zero, and gives the lowest integer for a value that has none.
#if defined(__AVX512F__)
using Register = __m512i;
GRADWIRE_INLINE Ints Truncate(Floats x) {
  return reinterpret_cast<Ints>(_mm512_maskz_cvttps_epi32(0xffff, x));
}
GRADWIRE_INLINE Floats ToFloats(Ints x) {
  return _mm512_maskz_cvtepi32_ps(0xffff, reinterpret_cast<Register>(x));
}
#elif defined(__AVX2__)
using Register = __m256i;
GRADWIRE_INLINE Ints Truncate(Floats x) { return reinterpret_cast<Ints>(_mm256_cvttps_epi32(x)); }
GRADWIRE_INLINE Floats ToFloats(Ints x) {
  return _mm256_cvtepi32_ps(reinterpret_cast<Register>(x));
}
#else
using Register = __m128i;
GRADWIRE_INLINE Ints Truncate(Floats x) { return reinterpret_cast<Ints>(_mm_cvttps_epi32(x)); }
GRADWIRE_INLINE Floats ToFloats(Ints x) { return _mm_cvtepi32_ps(reinterpret_cast<Register>(x)); }
#endif

template <typename Vector>
GRADWIRE_INLINE Register Raw(Vector vector) {
  return reinterpret_cast<Register>(vector);
}

}  // namespace GRADWIRE_ISA
}  // namespace gradwire
