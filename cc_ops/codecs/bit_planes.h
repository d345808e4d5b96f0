// Packs one code of 1 to 16 bits for each element, in planes that vector units can fill.
//
// A code's whole bytes come first, lowest first, each as a plane of `size` bytes. Each bit that
// remains then has a plane of `size` bits, padded with zeros to a whole byte.
#pragma once

#include <algorithm>

#include "codecs/lanes.h"

namespace gradwire {
namespace GRADWIRE_ISA {

inline unsigned BitsFor(size_t codes) {
  unsigned bits = 1;
  while (size_t{1} << bits < codes) ++bits;
  return bits;
}

// One block's codes, split into their low and high bytes. Elements count from the block's start.
template <bool kHasHighByte>
struct CodeBlock {
  GRADWIRE_INLINE void Set(size_t i, Ints codes) {
    StoreBytes(bytes[0] + i, codes);
    if (kHasHighByte) StoreBytes(bytes[1] + i, codes >> 8);
  }

  GRADWIRE_INLINE Ints Get(size_t i) const {
    return kHasHighByte ? LoadBytes(bytes[0] + i) | LoadBytes(bytes[1] + i) << 8
                        : LoadBytes(bytes[0] + i);
  }

  alignas(64) uint8_t bytes[2][kBlock];
};

// For each byte, its bits as eight bytes.
struct Spreads {
  constexpr Spreads() : of() {
    for (uint64_t byte = 0; byte < 256; ++byte) {
      for (unsigned bit = 0; bit < 8; ++bit) of[byte] |= (byte >> bit & 1) << 8 * bit;
    }
  }
  uint64_t of[256];
};

class BitPlanes {
 public:
  BitPlanes(size_t size, unsigned width)
      : size_(size), byte_planes_(width / 8), bit_planes_(width % 8) {}

  size_t bytes() const { return byte_planes_ * size_ + bit_planes_ * BytesFor(size_); }

  // Writes the codes of the block [begin, end) into their places among the planes.
  template <typename Block>
  void Write(Block* block, size_t begin, size_t end, uint8_t* planes) const {
    const size_t count = end - begin;
    for (size_t plane = 0; plane < byte_planes_; ++plane) {
      std::memcpy(planes + plane * size_ + begin, block->bytes[plane], count);
    }
    if (bit_planes_ == 0) return;
    uint8_t* const codes = block->bytes[byte_planes_];
    std::fill(codes + count, codes + RoundUp(count), uint8_t{0});
    for (unsigned bit = 0; bit < bit_planes_; ++bit) {
      uint64_t words[kBlock / 64];
      for (size_t i = 0; i < count; i += 64) words[i / 64] = GatherBit(codes + i, bit);
      std::memcpy(planes + BitPlane(bit) + begin / 8, words, BytesFor(count));
    }
  }

  // The reverse. Codes past `end`, up to a whole vector, are zero or the padding's bits.
  template <bool kHasHighByte>
  void Read(const uint8_t* planes, size_t begin, size_t end, CodeBlock<kHasHighByte>* block) const {
    const size_t count = end - begin;
    // A small tensor's codes may be narrow even where the codec allows wide ones.
    if (kHasHighByte && byte_planes_ == 0) std::fill_n(block->bytes[1], RoundUp(count), uint8_t{0});
    for (size_t plane = 0; plane < byte_planes_; ++plane) {
      std::memcpy(block->bytes[plane], planes + plane * size_ + begin, count);
      std::fill(block->bytes[plane] + count, block->bytes[plane] + RoundUp(count), uint8_t{0});
    }
    if (byte_planes_ == 2) return;
    uint64_t words[7][kBlock / 64];
    for (unsigned bit = 0; bit < bit_planes_; ++bit) {
      words[bit][(count - 1) / 64] = 0;
      std::memcpy(words[bit], planes + BitPlane(bit) + begin / 8, BytesFor(count));
    }
    for (size_t i = 0; i < count; i += 64) {
      ScatterBits(&words[0][i / 64], block->bytes[byte_planes_] + i);
    }
  }

 private:
  static size_t RoundUp(size_t count) { return (count + 63) / 64 * 64; }
  size_t BitPlane(unsigned bit) const { return byte_planes_ * size_ + bit * BytesFor(size_); }

  // One bit of each of 64 bytes.
  static GRADWIRE_INLINE uint64_t GatherBit(const uint8_t* codes, unsigned bit) {
#if defined(__AVX512F__)
    return _mm512_test_epi8_mask(_mm512_load_si512(codes),
                                 _mm512_set1_epi8(static_cast<char>(1 << bit)));
#else
    uint64_t word = 0;
    const __m128i to_top = _mm_cvtsi32_si128(static_cast<int>(7 - bit));
#pragma GCC unroll 4
    for (size_t part = 0; part < 64; part += 16) {
      const __m128i shifted = _mm_sll_epi16(LoadUnaligned<__m128i>(codes + part), to_top);
      word |= static_cast<uint64_t>(_mm_movemask_epi8(shifted)) << part;
    }
    return word;
#endif
  }

  // Makes 64 bytes of one word from each plane. The words are a block apart.
  GRADWIRE_INLINE void ScatterBits(const uint64_t* words, uint8_t* codes) const {
#if defined(__AVX512F__)
    __m512i bytes = {};
    for (unsigned bit = 0; bit < bit_planes_; ++bit, words += kBlock / 64) {
      bytes =
          _mm512_mask_add_epi8(bytes, *words, bytes, _mm512_set1_epi8(static_cast<char>(1 << bit)));
    }
    _mm512_store_si512(codes, bytes);
#elif defined(__AVX2__)
    // Each of four bytes is copied eight times, and each copy tests its own bit.
    constexpr int64_t kEightTimes = 0x0101010101010101;
    const __m256i copies = _mm256_set_epi64x(3 * kEightTimes, 2 * kEightTimes, kEightTimes, 0);
    const __m256i own_bits = _mm256_set1_epi64x(static_cast<int64_t>(0x8040201008040201));
    for (size_t half = 0; half < 2; ++half) {
      __m256i bytes = {};
      for (unsigned bit = bit_planes_; bit-- > 0;) {
        const auto word = static_cast<int32_t>(words[bit * (kBlock / 64)] >> 32 * half);
        const __m256i spread = _mm256_shuffle_epi8(_mm256_set1_epi32(word), copies);
        bytes = _mm256_sub_epi8(_mm256_add_epi8(bytes, bytes),
                                _mm256_cmpeq_epi8(spread & own_bits, own_bits));
      }
      StoreUnaligned(codes + 32 * half, bytes);
    }
#else
    static constexpr Spreads kSpreads;
    uint64_t bytes[8] = {};
    for (unsigned bit = 0; bit < bit_planes_; ++bit, words += kBlock / 64) {
#pragma GCC unroll 8
      for (size_t part = 0; part < 8; ++part) {
        bytes[part] |= kSpreads.of[*words >> 8 * part & 255] << bit;
      }
    }
    std::memcpy(codes, bytes, sizeof bytes);
#endif
  }

  size_t size_;
  size_t byte_planes_;
  unsigned bit_planes_;
};

}  // namespace GRADWIRE_ISA
}  // namespace gradwire
