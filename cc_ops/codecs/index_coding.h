// Codes `count` ascending indices below `size`. The length follows from those two numbers.
//
// Elias-Fano: each index's `width` low bits, packed, and then a bit string in which index number i
// sets bit (index >> width) + i. With width = floor(log2(size / count)) that is under width + 3
// bits an index. Where that would save less than a quarter of a bitmap of `size` bits, the
// bitmap is used, which is much faster. Bits fill each byte
// from the lowest, and each string is padded with zeros to a whole byte. No index, or all of them,
// takes no bytes.
#pragma once

#include <algorithm>
#include <numeric>
#include <string>

#include "codecs/marked.h"
#include "kernels/bytes.h"

namespace gradwire {
namespace GRADWIRE_ISA {

class IndexCoding {
 public:
  IndexCoding(size_t size, size_t count) : size_(size), count_(count) {
    if (count == 0 || count == size) return;
    width_ = static_cast<unsigned>(63 - __builtin_clzll(size / count));
    low_bytes_ = BytesFor(count * width_);
    high_bytes_ = BytesFor(((size - 1) >> width_) + count);
    if (4 * bytes() < 3 * BytesFor(size)) return;
    width_ = 0;
    stride_ = 0;
    low_bytes_ = 0;
    high_bytes_ = BytesFor(size);
  }

  // An upper bound on bytes() for every count up to `count`.
  static size_t MaxBytes(size_t size, size_t count) {
    const size_t bytes = IndexCoding(size, std::min(count, size - 1)).bytes() + 2;
    return 4 * bytes < 3 * BytesFor(size) ? bytes : BytesFor(size);
  }

  size_t bytes() const { return low_bytes_ + high_bytes_; }

  void Write(const uint32_t* indices, Writer* payload) const {
    if (bytes() == 0) return;
    WriteLowBits(indices, payload->Take(low_bytes_));
    uint8_t* const high = payload->Take(high_bytes_);
    std::fill_n(high, high_bytes_, uint8_t{0});
    const IndexCoding coding = *this;  // A copy, which the byte stores cannot alias.
    for (size_t i = 0; i < coding.count_; ++i) {
      const size_t bit = (indices[i] >> coding.width_) + i * coding.stride_;
      high[bit / 8] |= static_cast<uint8_t>(1u << bit % 8);
    }
  }

  // The indices that it returns are strictly ascending and below `size`.
  void Read(Reader* payload, uint32_t* indices) const {
    if (bytes() == 0) return std::iota(indices, indices + count_, 0u);
    const Bitmap low(payload, low_bytes_), high(payload, high_bytes_);
    RequireCount(high.Count());
    const uint8_t* const low_bytes = low.bytes();
    const uint64_t low_mask = (uint64_t{1} << width_) - 1;
    const IndexCoding coding = *this;
    size_t i = 0;
    uint64_t least = 0;
    bool ascending = true;
    high.ForEach([&](size_t bit) __attribute__((always_inline)) {
      const size_t at = i * coding.width_;
      const uint64_t index = (bit - i * coding.stride_) << coding.width_ |
                             (LoadUnaligned<uint64_t>(low_bytes + at / 8) >> at % 8 & low_mask);
      ascending &= index >= least;
      least = index + 1;
      indices[i++] = static_cast<uint32_t>(index);
    });
    if (!ascending) throw DamagedPayload("its indices do not ascend");
    if (least > size_) RefuseIndex(least - 1);
  }

  void Write(const Bitmap& bitmap, Writer* payload) const {
    if (stride_ == 0 || bytes() == 0) return payload->Put(bitmap.bytes(), bytes());
    Buffer<uint32_t> indices(count_);
    bitmap.ToIndices(indices.data());
    Write(indices.data(), payload);
  }

  // Exactly `count` of its bits are set, all below `size`.
  Bitmap ReadBitmap(Reader* payload) const {
    if (stride_ == 0) {
      Bitmap bitmap(payload, bytes());
      RequireCount(bitmap.Count());
      for (size_t index = size_; index < 8 * bytes(); ++index) {
        if (bitmap.Has(index)) RefuseIndex(index);
      }
      return bitmap;
    }
    Buffer<uint32_t> indices(count_);
    Read(payload, indices.data());
    Bitmap bitmap(size_);
    for (size_t i = 0; i < count_; ++i) bitmap.Add(indices[i]);
    return bitmap;
  }

 private:
  void RequireCount(size_t marked) const {
    if (marked == count_) return;
    throw DamagedPayload("it has " + std::to_string(marked) + " indices for " +
                         std::to_string(count_) + " values");
  }

  [[noreturn]] void RefuseIndex(size_t index) const {
    throw DamagedPayload("index " + std::to_string(index) + " is outside a tensor of " +
                         std::to_string(size_) + " elements");
  }

  void WriteLowBits(const uint32_t* indices, uint8_t* next) const {
    const unsigned width = width_;
    uint64_t pending = 0;
    unsigned bits = 0;
    for (const uint32_t* end = indices + count_; indices != end; ++indices) {
      pending |= static_cast<uint64_t>(*indices & ((1u << width) - 1)) << bits;
      bits += width;
      if (bits < 32) continue;
      StoreUnaligned(next, static_cast<uint32_t>(pending));
      next += 4;
      pending >>= 32;
      bits -= 32;
    }
    std::memcpy(next, &pending, BytesFor(bits));
  }

  size_t size_;
  size_t count_;
  unsigned width_ = 0;
  size_t stride_ = 1;  // 1 for Elias-Fano, 0 for a bitmap.
  size_t low_bytes_ = 0;
  size_t high_bytes_ = 0;
};

}  // namespace GRADWIRE_ISA
}  // namespace gradwire
