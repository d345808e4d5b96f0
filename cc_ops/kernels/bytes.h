// Bounds-checked access to a payload. Numbers are little-endian and unaligned.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <stdexcept>
#include <string>

namespace gradwire {

// Repeated, it is a NaN in every float format.
constexpr uint8_t kNanByte = 0xff;

// The payload is not one that the encoder could have written.
class DamagedPayload : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

template <typename T>
inline T LoadUnaligned(const void* source) {
  T value;
  std::memcpy(&value, source, sizeof value);
  return value;
}

template <typename T>
inline void StoreUnaligned(void* target, T value) {
  std::memcpy(target, &value, sizeof value);
}

inline size_t BytesFor(size_t bits) { return (bits + 7) / 8; }

// The bits of the largest magnitude, which order as the magnitudes do, with NaN above Inf.
inline int32_t LargestMagnitude(const float* values, size_t size) {
  int32_t largest = 0;
  for (size_t i = 0; i < size; ++i) {
    const int32_t bits = LoadUnaligned<int32_t>(values + i) & 0x7fffffff;
    largest = bits > largest ? bits : largest;
  }
  return largest;
}

inline bool AreFinite(const float* values, size_t size) {
  // An exponent of all ones carries into the sign.
  using Words = uint32_t __attribute__((vector_size(16)));
  Words carries = {};
  size_t i = 0;
#pragma GCC unroll 4
  for (; i + 4 <= size; i += 4) {
    carries |= (LoadUnaligned<Words>(values + i) & 0x7f800000u) + 0x00800000u;
  }
  const bool has_carry = (carries[0] | carries[1] | carries[2] | carries[3]) >> 31;
  return !has_carry && LargestMagnitude(values + i, size - i) < 0x7f800000;
}

class Writer {
 public:
  Writer(uint8_t* data, size_t capacity) : data_(data), capacity_(capacity) {}

  size_t size() const { return size_; }

  // The next `count` bytes, for the caller to fill.
  uint8_t* Take(size_t count) {
    if (count > capacity_ - size_) throw std::logic_error("a codec exceeded its own size bound");
    size_ += count;
    return data_ + size_ - count;
  }

  template <typename T>
  void Put(T value) {
    StoreUnaligned(Take(sizeof value), value);
  }

  void Put(const void* bytes, size_t count) {
    if (count > 0) std::memcpy(Take(count), bytes, count);
  }

  // LEB128: seven bits a byte, lowest first, with the top bit set on all but the last.
  void PutVarint(uint64_t value) {
    for (; value >= 0x80; value >>= 7) Put(static_cast<uint8_t>(value | 0x80));
    Put(static_cast<uint8_t>(value));
  }

 private:
  uint8_t* data_;
  size_t capacity_;
  size_t size_ = 0;
};

class Reader {
 public:
  Reader(const uint8_t* data, size_t size) : data_(data), left_(size) {}

  size_t left() const { return left_; }

  const uint8_t* Take(size_t count) {
    if (count > left_) {
      throw DamagedPayload("it is cut short: " + std::to_string(count) + " bytes are needed and " +
                           std::to_string(left_) + " are left");
    }
    data_ += count;
    left_ -= count;
    return data_ - count;
  }

  template <typename T>
  T Get() {
    return LoadUnaligned<T>(Take(sizeof(T)));
  }

  // A uint32 that counts elements, of which there are at most `limit`.
  size_t GetCount(size_t limit) { return AtMost(Get<uint32_t>(), limit); }

  // What Writer::PutVarint wrote, if it has at most 35 bits.
  size_t GetVarint(size_t limit) {
    size_t value = 0;
    for (size_t shift = 0; shift < 35; shift += 7) {
      const size_t byte = Get<uint8_t>();
      value |= (byte & 0x7f) << shift;
      if (byte < 0x80) return AtMost(value, limit);
    }
    throw DamagedPayload("a number does not end");
  }

 private:
  static size_t AtMost(size_t value, size_t limit) {
    if (value <= limit) return value;
    throw DamagedPayload("it counts " + std::to_string(value) + " elements where at most " +
                         std::to_string(limit) + " fit");
  }

  const uint8_t* data_;
  size_t left_;
};

}  // namespace gradwire
