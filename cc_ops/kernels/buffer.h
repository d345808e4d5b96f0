// An array that, unlike std::vector, does not fill the memory that it gains.
#pragma once

#include <sys/mman.h>

#include <algorithm>
#include <cstddef>
#include <cstdlib>
#include <cstring>
#include <memory>
#include <new>
#include <utility>

namespace gradwire {

template <typename T>
class Buffer {
 public:
  Buffer() = default;
  explicit Buffer(size_t size) { Resize(size); }
  Buffer(Buffer&& other) noexcept { *this = std::move(other); }

  // Leaves `other` empty.
  Buffer& operator=(Buffer&& other) noexcept {
    data_ = std::move(other.data_);
    size_ = std::exchange(other.size_, 0);
    capacity_ = std::exchange(other.capacity_, 0);
    return *this;
  }

  T* data() { return data_.get(); }
  const T* data() const { return data_.get(); }
  size_t size() const { return size_; }
  T& operator[](size_t i) { return data()[i]; }
  const T& operator[](size_t i) const { return data()[i]; }

  // Keeps the first size() elements.
  void Reserve(size_t capacity) {
    if (data_ && capacity <= capacity_) return;
    capacity = std::max({capacity, 2 * capacity_, size_t{1}});
    void* memory = nullptr;
    const size_t bytes = capacity * sizeof(T);
    const bool is_huge = bytes >= 4 * kHugePage;
    if (posix_memalign(&memory, is_huge ? kHugePage : kCacheLine, bytes) != 0) {
      throw std::bad_alloc();
    }
    if (is_huge) madvise(memory, bytes, MADV_HUGEPAGE);  // Only a hint: it may fail.
    if (size_ > 0) std::memcpy(memory, data(), size_ * sizeof(T));
    data_.reset(static_cast<T*>(memory));
    capacity_ = capacity;
  }

  void Resize(size_t size) {
    Reserve(size);
    size_ = size;
  }

  void Append(const Buffer& other) {
    const size_t start = size_;
    Resize(start + other.size());
    if (other.size() > 0) std::memcpy(data() + start, other.data(), other.size() * sizeof(T));
  }

 private:
  enum : size_t { kCacheLine = 64, kHugePage = 2 << 20 };
  struct Free {
    void operator()(T* memory) const { std::free(memory); }
  };

  std::unique_ptr<T, Free> data_;
  size_t size_ = 0;
  size_t capacity_ = 0;
};

}  // namespace gradwire
