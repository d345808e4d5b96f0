// Moves data between lanes: by a comparison's result, by a table, or to and from bytes.
#pragma once

#include "codecs/simd.h"

namespace gradwire {
namespace GRADWIRE_ISA {

// Some of a vector's lanes.
class LaneSet {
 public:
  explicit LaneSet(unsigned bits) : bits_(bits) {}

  static GRADWIRE_INLINE LaneSet Greater(Ints a, Ints b) {
#if defined(__AVX512F__)
    return LaneSet(_mm512_cmpgt_epi32_mask(Raw(a), Raw(b)));
#elif defined(__AVX2__)
    return LaneSet(static_cast<unsigned>(_mm256_movemask_ps(reinterpret_cast<__m256>(a > b))));
#else
    return LaneSet(static_cast<unsigned>(_mm_movemask_ps(reinterpret_cast<__m128>(a > b))));
#endif
  }

  // The lanes in which a comparison held.
  static GRADWIRE_INLINE LaneSet Where(Ints holds) { return Greater(Ints{}, holds); }

  // Those of the vector that starts at element i, from a bitmap with a spare byte at its end.
  static GRADWIRE_INLINE LaneSet At(const uint8_t* bitmap, size_t i) {
    const unsigned bits = LoadUnaligned<uint16_t>(bitmap + i / 8);
    return LaneSet((kLanes < 8 ? bits >> i % 8 : bits) & ((1u << kLanes) - 1));
  }

  // The reverse of At. A bitmap must be written in ascending order.
  GRADWIRE_INLINE void Mark(uint8_t* bitmap, size_t i) const {
    if (kLanes == 16) return StoreUnaligned(bitmap + i / 8, static_cast<uint16_t>(bits_));
    const bool starts_byte = kLanes == 8 || i % 8 == 0;
    bitmap[i / 8] = static_cast<uint8_t>(starts_byte ? bits_ : bitmap[i / 8] | bits_ << 4);
  }

  GRADWIRE_INLINE size_t size() const {
#if defined(__AVX2__)
    return static_cast<size_t>(__builtin_popcount(bits_));
#else
    return 0x4332322132212110u >> 4 * bits_ & 15;  // Nibble i is the number of ones in i.
#endif
  }

  // The vector with zeros in these lanes.
  GRADWIRE_INLINE Floats Clear(Floats values) const {
#if defined(__AVX512F__)
    return _mm512_mask_mov_ps(values, static_cast<__mmask16>(bits_), Floats{});
#else
    return Members() ? Floats{} : values;
#endif
  }

  // Writes these lanes side by side. `target` must have room for a whole vector.
  template <typename Vector>
  GRADWIRE_INLINE void Pack(Vector vector, void* target) const {
#if defined(__AVX512F__)
    const __m512i lanes = Raw(vector);
    Store(target, _mm512_mask_compress_epi32(lanes, static_cast<__mmask16>(bits_), lanes), kLanes);
#elif defined(__AVX2__)
    Store(target, Permute(Raw(vector), Orders().packing[bits_]), kLanes);
#else
    auto* next = static_cast<uint8_t*>(target);
    for (size_t lane = 0; lane < kLanes; ++lane) {
      StoreUnaligned(next, vector[lane]);
      next += 4 * (bits_ >> lane & 1);
    }
#endif
  }

  // The reverse of Pack, with zeros in the other lanes. It reads a whole vector from `source`.
  template <typename Vector>
  GRADWIRE_INLINE Vector Unpack(const void* source) const {
    const Ints packed = Load<Ints>(source, kLanes);
#if defined(__AVX512F__)
    return reinterpret_cast<Vector>(
        _mm512_maskz_expand_epi32(static_cast<__mmask16>(bits_), Raw(packed)));
#elif defined(__AVX2__)
    const __m256i spread = Permute(Raw(packed), Orders().unpacking[bits_]);
    return reinterpret_cast<Vector>(reinterpret_cast<Ints>(spread) & Members());
#else
    Ints spread = {};
    for (size_t lane = 0, next = 0; lane < kLanes; next += bits_ >> lane & 1, ++lane) {
      spread[lane] = packed[next];
    }
    return reinterpret_cast<Vector>(spread & Members());
#endif
  }

 private:
  GRADWIRE_INLINE Ints Members() const {
    return ((Ints{} + 1) << LaneNumbers() & static_cast<int32_t>(bits_)) != 0;
  }

#if defined(__AVX2__) && !defined(__AVX512F__)
  // For each set of eight lanes, where each lane of the result comes from, a byte each.
  struct LaneOrders {
    constexpr LaneOrders() : packing(), unpacking() {
      for (unsigned set = 0; set < 256; ++set) {
        for (uint64_t lane = 0, place = 0; lane < 8; place += set >> lane & 1, ++lane) {
          if (set >> lane & 1) packing[set] |= lane << 8 * place;
          unpacking[set] |= place << 8 * lane;
        }
      }
    }
    uint64_t packing[256];
    uint64_t unpacking[256];
  };

  static GRADWIRE_INLINE const LaneOrders& Orders() {
    static constexpr LaneOrders kOrders;
    return kOrders;
  }

  static GRADWIRE_INLINE __m256i Permute(__m256i lanes, uint64_t order) {
    const __m128i bytes = _mm_cvtsi64_si128(static_cast<int64_t>(order));
    return _mm256_permutevar8x32_epi32(lanes, _mm256_cvtepu8_epi32(bytes));
  }
#endif

  unsigned bits_;
};

// Writes the low byte of each lane.
GRADWIRE_INLINE void StoreBytes(uint8_t* target, Ints lanes) {
#if defined(__AVX512F__)
  StoreUnaligned(target, _mm512_maskz_cvtepi32_epi8(0xffff, Raw(lanes)));
#elif defined(__AVX2__)
  const __m256i low = Raw(lanes & 255);
  const __m128i words =
      _mm_packs_epi32(_mm256_castsi256_si128(low), _mm256_extracti128_si256(low, 1));
  StoreUnaligned(target, _mm_cvtsi128_si64(_mm_packus_epi16(words, words)));
#else
  const __m128i words = _mm_packs_epi32(Raw(lanes & 255), __m128i{});
  StoreUnaligned(target, _mm_cvtsi128_si32(_mm_packus_epi16(words, words)));
#endif
}

GRADWIRE_INLINE Ints LoadBytes(const uint8_t* source) {
#if defined(__AVX512F__)
  return reinterpret_cast<Ints>(_mm512_maskz_cvtepu8_epi32(0xffff, LoadUnaligned<__m128i>(source)));
#elif defined(__AVX2__)
  const __m128i bytes = _mm_cvtsi64_si128(LoadUnaligned<int64_t>(source));
  return reinterpret_cast<Ints>(_mm256_cvtepu8_epi32(bytes));
#else
  const __m128i bytes = _mm_cvtsi32_si128(LoadUnaligned<int32_t>(source));
  return reinterpret_cast<Ints>(_mm_unpacklo_epi16(_mm_unpacklo_epi8(bytes, __m128i{}), __m128i{}));
#endif
}

// table[index] in each lane. The table has `size` entries, a power of two, and is padded to at
// least 32. Small ones are read by permuting registers, which is far faster than a gather.
GRADWIRE_INLINE Floats Lookup(const float* table, size_t size, Ints index) {
#if defined(__AVX512F__)
  const auto among_32 = [&](size_t first) -> Floats {
    return _mm512_permutex2var_ps(Load<Floats>(table + first, kLanes), Raw(index),
                                  Load<Floats>(table + first + kLanes, kLanes));
  };
  if (size <= 16)
    return _mm512_maskz_permutexvar_ps(0xffff, Raw(index), Load<Floats>(table, kLanes));
  if (size == 32) return among_32(0);
  const auto among_64 = [&](size_t first) {
    return (index & 32) != 0 ? among_32(first + 32) : among_32(first);
  };
  if (size == 64) return among_64(0);
  if (size == 128) return (index & 64) != 0 ? among_64(64) : among_64(0);
  return _mm512_mask_i32gather_ps(Floats{}, 0xffff, Raw(index), table, 4);
#elif defined(__AVX2__)
  const auto among_8 = [&](size_t first) -> Floats {
    return _mm256_permutevar8x32_ps(Load<Floats>(table + first, kLanes), Raw(index));
  };
  // A blend looks at the sign bit.
  const auto by_bit = [&](int bit, Floats clear, Floats set) -> Floats {
    return _mm256_blendv_ps(clear, set, reinterpret_cast<Floats>(index << (31 - bit)));
  };
  const auto among_16 = [&](size_t first) { return by_bit(3, among_8(first), among_8(first + 8)); };
  const auto among_32 = [&](size_t at) { return by_bit(4, among_16(at), among_16(at + 16)); };
  if (size <= 8) return among_8(0);
  if (size == 16) return among_16(0);
  if (size == 32) return among_32(0);
  if (size == 64) return by_bit(5, among_32(0), among_32(32));
  return _mm256_mask_i32gather_ps(Floats{}, table, Raw(index), reinterpret_cast<Floats>(Ints{} - 1),
                                  4);
#else
  static_cast<void>(size);
  return Floats{table[index[0]], table[index[1]], table[index[2]], table[index[3]]};
#endif
}

}  // namespace GRADWIRE_ISA
}  // namespace gradwire
