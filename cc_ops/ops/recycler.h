// Reuses the memory of an op's large output from one step to the next.
//
// However it is tuned, glibc maps a very large block afresh for each request, and faulting its
// pages in costs several times more than decoding into them.
#pragma once

#include <memory>
#include <mutex>
#include <string>

#include "kernels/buffer.h"
#include "tensorflow/core/framework/allocator.h"
#include "tensorflow/core/framework/op_kernel.h"
#include "tensorflow/core/lib/core/refcount.h"

namespace gradwire {

class Recycler {
 public:
  // Throws std::bad_alloc.
  tensorflow::Tensor Allocate(tensorflow::DataType type, const tensorflow::TensorShape& shape) {
    constexpr tensorflow::int64 kLargeBytes = 24 << 20;
    const bool is_large = shape.num_elements() * tensorflow::DataTypeSize(type) >= kLargeBytes;
    tensorflow::Tensor tensor(is_large ? pool_.get() : tensorflow::cpu_allocator(), type, shape);
    if (!tensor.IsInitialized()) throw std::bad_alloc();
    return tensor;
  }

 private:
  // Lends one block at a time. It counts references, as a tensor may outlive its op.
  class Pool : public tensorflow::Allocator, public tensorflow::core::RefCounted {
   public:
    std::string Name() override { return "gradwire_recycler"; }

    void* AllocateRaw(size_t alignment, size_t bytes) override {
      const std::lock_guard<std::mutex> lock(mutex_);
      if (!is_lent_ && block_.size() != bytes) block_ = Buffer<uint8_t>(bytes);
      void* memory =
          is_lent_ ? tensorflow::cpu_allocator()->AllocateRaw(alignment, bytes) : block_.data();
      is_lent_ = true;
      if (memory) Ref();
      return memory;
    }

    void DeallocateRaw(void* memory) override {
      if (!TakeBack(memory)) tensorflow::cpu_allocator()->DeallocateRaw(memory);
      Unref();
    }

   private:
    bool TakeBack(void* memory) {
      const std::lock_guard<std::mutex> lock(mutex_);
      if (memory != block_.data()) return false;
      is_lent_ = false;
      return true;
    }

    std::mutex mutex_;
    Buffer<uint8_t> block_;
    bool is_lent_ = false;
  };

  tensorflow::core::RefCountPtr<Pool> pool_{new Pool};
};

}  // namespace gradwire
