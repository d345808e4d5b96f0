// Reuses the memory of an op's large output from one step to the next.
//
// However it is tuned, glibc maps a very large block afresh for each request, and faulting its
// pages in costs several times more than decoding into them.
#pragma once

#include <memory>
#include <mutex>
#include <string>

#include "kernels/buffer.h"
#include "ops/op_support.h"
#include "tensorflow/core/framework/allocator.h"
#include "tensorflow/core/lib/core/refcount.h"

namespace gradwire {

class Recycler {
 public:
  // Throws std::bad_alloc.
  tf::Tensor Allocate(tf::DataType type, const tf::TensorShape& shape) {
    constexpr tf::int64 kLargeBytes = 24 << 20;
    const bool is_large = shape.num_elements() * tf::DataTypeSize(type) >= kLargeBytes;
    tf::Tensor tensor(is_large ? pool_.get() : tf::cpu_allocator(), type, shape);
    if (!tensor.IsInitialized()) throw std::bad_alloc();
    return tensor;
  }

  // Makes output `i`, in the memory of input `i` where nothing else needs that.
  float* OutputLikeInput(tf::OpKernelContext* context, int i) {
    tf::Tensor* result = nullptr;
    const tf::TensorShape& shape = context->input(i).shape();
    if (!context->forward_input_to_output_with_shape(i, i, shape, &result)) {
      context->set_output(i, Allocate(tf::DT_FLOAT, shape));
    }
    return DataOf<float>(*context->mutable_output(i));
  }

 private:
  // Lends one block at a time. It counts references, as a tensor may outlive its op.
  class Pool : public tf::Allocator, public tf::core::RefCounted {
   public:
    std::string Name() override { return "gradwire_recycler"; }

    void* AllocateRaw(size_t alignment, size_t bytes) override {
      const std::lock_guard<std::mutex> lock(mutex_);
      if (!is_lent_ && block_.size() != bytes) block_ = Buffer<uint8_t>(bytes);
      void* memory = is_lent_ ? tf::cpu_allocator()->AllocateRaw(alignment, bytes) : block_.data();
      is_lent_ = true;
      if (memory) Ref();
      return memory;
    }

    void DeallocateRaw(void* memory) override {
      if (!TakeBack(memory)) tf::cpu_allocator()->DeallocateRaw(memory);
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

  tf::core::RefCountPtr<Pool> pool_{new Pool};
};

}  // namespace gradwire
