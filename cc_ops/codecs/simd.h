// Vectors of the width that this build's instruction set has.
//
// The codecs are written once against this file and compiled into one namespace for each
// instruction set. Only what the compiler's vector extensions cannot say is spelt out three times.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <type_traits>

#include "kernels/bytes.h"

#if defined(__AVX2__)
#include <immintrin.h>
#endif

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
typedef uint16_t Halves __attribute__((vector_size(2 * kLanes)));

// A float's bits without the sign. They order like its magnitude, with Inf and NaN on top.
using Key = int32_t;
constexpr Key kInfinityKey = 0x7f800000;

GRADWIRE_INLINE Key KeyOf(float value) { return LoadUnaligned<Key>(&value) & 0x7fffffff; }
GRADWIRE_INLINE Ints KeyOf(Floats values) { return reinterpret_cast<Ints>(values) & 0x7fffffff; }

GRADWIRE_INLINE Ints Max(Ints a, Ints b) { return a > b ? a : b; }

GRADWIRE_INLINE Key Largest(Ints keys) {
  Key largest = keys[0];
  for (size_t lane = 1; lane < kLanes; ++lane)
    largest = keys[lane] > largest ? keys[lane] : largest;
  return largest;
}

GRADWIRE_INLINE Ints LaneNumbers() {
  Ints numbers = {};
  for (size_t lane = 0; lane < kLanes; ++lane) numbers[lane] = static_cast<int32_t>(lane);
  return numbers;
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

// The lanes in which a comparison held.
class LaneSet {
 public:
  static GRADWIRE_INLINE LaneSet Greater(Ints a, Ints b) {
#if defined(__AVX512F__)
    return LaneSet(
        _mm512_cmpgt_epi32_mask(reinterpret_cast<__m512i>(a), reinterpret_cast<__m512i>(b)));
#elif defined(__AVX2__)
    return LaneSet(static_cast<unsigned>(_mm256_movemask_ps(reinterpret_cast<__m256>(a > b))));
#else
    unsigned bits = 0;
    for (size_t lane = 0; lane < kLanes; ++lane) bits |= unsigned{a[lane] > b[lane]} << lane;
    return LaneSet(bits);
#endif
  }

  GRADWIRE_INLINE size_t size() const {
#if defined(__AVX2__)
    return static_cast<size_t>(__builtin_popcount(bits_));
#else
    return 0x4332322132212110u >> 4 * bits_ & 15;  // Nibble i is the number of ones in i.
#endif
  }

  // Writes these lanes side by side. `target` must have room for a whole vector.
  template <typename Vector>
  GRADWIRE_INLINE void Pack(Vector vector, void* target) const {
#if defined(__AVX512F__)
    const __m512i lanes = reinterpret_cast<__m512i>(vector);
    _mm512_storeu_si512(target,
                        _mm512_mask_compress_epi32(lanes, static_cast<__mmask16>(bits_), lanes));
#elif defined(__AVX2__)
    const __m128i order = _mm_cvtsi64_si128(static_cast<int64_t>(LaneOrder(bits_)));
    _mm256_storeu_si256(static_cast<__m256i*>(target),
                        _mm256_permutevar8x32_epi32(reinterpret_cast<__m256i>(vector),
                                                    _mm256_cvtepu8_epi32(order)));
#else
    auto* next = static_cast<uint8_t*>(target);
    for (size_t lane = 0; lane < kLanes; ++lane) {
      StoreUnaligned(next, vector[lane]);
      next += 4 * (bits_ >> lane & 1);
    }
#endif
  }

 private:
  explicit LaneSet(unsigned bits) : bits_(bits) {}

  // For each set of eight lanes, its members' numbers, a byte each.
  struct LaneOrders {
    constexpr LaneOrders() : of() {
      for (unsigned set = 0; set < 256; ++set) {
        for (unsigned lane = 8; lane-- > 0;) {
          if (set >> lane & 1) of[set] = of[set] << 8 | lane;
        }
      }
    }
    uint64_t of[256];
  };

  static GRADWIRE_INLINE uint64_t LaneOrder(unsigned set) {
    static constexpr LaneOrders kOrders;
    return kOrders.of[set];
  }

  unsigned bits_;
};

}  // namespace GRADWIRE_ISA
}  // namespace gradwire
