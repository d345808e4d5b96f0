// Connects the kernels to TensorFlow's errors, threads and per-session resources.
#pragma once

#include <sys/mman.h>

#include <exception>
#include <mutex>
#include <new>
#include <string>
#include <unordered_map>
#include <vector>

#include "kernels/bytes.h"
#include "kernels/state.h"
#include "kernels/workers.h"
#include "tensorflow/core/framework/common_shape_fns.h"
#include "tensorflow/core/framework/node_def_util.h"
#include "tensorflow/core/framework/op.h"
#include "tensorflow/core/framework/op_kernel.h"
#include "tensorflow/core/framework/resource_mgr.h"
#include "tensorflow/core/lib/core/threadpool.h"
#include "tensorflow/core/util/padding.h"

namespace gradwire {

namespace tf = ::tensorflow;

using Names = std::vector<std::string>;

// Empty if the node has no such attribute. TensorFlow has checked a kernel's node against its op.
template <typename T, typename Node>
T AttributeOf(const Node& node, const char* name) {
  T value{};
  tf::GetNodeAttr(node, name, &value).IgnoreError();
  return value;
}

inline void Require(const tf::Status& status) {
  if (tf::errors::IsResourceExhausted(status)) throw std::bad_alloc();
  if (!status.ok()) throw std::invalid_argument(status.error_message());
}

// An op whose kernel code may throw.
class CatchingOp : public tf::OpKernel {
 public:
  using tf::OpKernel::OpKernel;

  void Compute(tf::OpKernelContext* context) final {
    try {
      Run(context);
    } catch (const DamagedPayload& error) {
      context->SetStatus(tf::errors::DataLoss("A gradient payload is damaged: ", error.what()));
    } catch (const std::bad_alloc&) {
      context->SetStatus(tf::errors::ResourceExhausted("Out of memory in ", name()));
    } catch (const std::exception& error) {
      context->SetStatus(tf::errors::InvalidArgument(error.what()));
    }
  }

 protected:
  virtual void Run(tf::OpKernelContext* context) = 0;
};

class IntraOpWorkers : public Workers {
 public:
  explicit IntraOpWorkers(tf::OpKernelContext* context)
      : pool_(*context->device()->tensorflow_cpu_worker_threads()) {}

 protected:
  size_t threads() const override { return static_cast<size_t>(pool_.num_threads); }

  void Run(size_t count, const std::function<void(size_t)>& task) const override {
    std::mutex mutex;
    std::exception_ptr failure;
    const auto run_range = [&](tf::int64 begin, tf::int64 end) {
      try {
        for (tf::int64 part = begin; part < end; ++part) task(static_cast<size_t>(part));
      } catch (...) {
        const std::lock_guard<std::mutex> lock(mutex);
        failure = std::current_exception();
      }
    };
    pool_.workers->TransformRangeConcurrently(1, static_cast<tf::int64>(count), run_range);
    if (failure) std::rethrow_exception(failure);
  }

 private:
  const tf::DeviceBase::CpuWorkerThreads& pool_;
};

// The session's slots. They are made on first use, and so need no initialiser.
class SessionState {
 public:
  explicit SessionState(tf::OpKernelContext* context) {
    const auto make = [](Resource** made) {
      *made = new Resource;
      return tf::Status::OK();
    };
    tf::ResourceMgr* manager = context->resource_manager();
    Require(manager->LookupOrCreate<Resource>(manager->default_container(), "gradwire_rank_state",
                                              &resource_, make));
  }
  SessionState(const SessionState&) = delete;
  SessionState& operator=(const SessionState&) = delete;
  ~SessionState() { resource_->Unref(); }

  Slot& operator[](const std::string& name) const {
    const std::lock_guard<std::mutex> lock(resource_->mutex);
    std::unique_ptr<Slot>& slot = resource_->slots[name];
    if (!slot) slot = std::make_unique<Slot>(name);
    return *slot;
  }

 private:
  struct Resource : tf::ResourceBase {
    std::string DebugString() const override { return "gradwire's per-rank state"; }
    std::mutex mutex;
    std::unordered_map<std::string, std::unique_ptr<Slot>> slots;
  };

  Resource* resource_ = nullptr;
};

// The shapes of an op that gives a result for each of its first inputs, and then one flag.
inline tf::Status LikeInputsThenFlag(tf::shape_inference::InferenceContext* context) {
  const int results = context->num_outputs() - 1;
  for (int i = 0; i < results; ++i) context->set_output(i, context->input(i));
  context->set_output(results, context->Scalar());
  return tf::Status::OK();
}

inline tf::Status Vectors(tf::shape_inference::InferenceContext* c) {
  for (int i = 0; i < c->num_outputs(); ++i) c->set_output(i, c->Vector(c->UnknownDim()));
  return tf::Status::OK();
}

inline size_t SizeOf(const tf::Tensor& tensor) { return static_cast<size_t>(tensor.NumElements()); }

// Tensor::flat would abort on a slice that is not aligned; the kernels need no alignment.
template <typename T>
T* DataOf(const tf::Tensor& tensor) {
  return reinterpret_cast<T*>(const_cast<char*>(tensor.tensor_data().data()));
}

inline tf::TensorShape VectorOf(size_t size) { return {static_cast<tf::int64>(size)}; }

// glibc maps a thread's tensor of this size anew each time. With small pages, the faults would take
// longer than filling it. The system is free to ignore the advice.
inline void PreferHugePages(const tf::Tensor& tensor) {
  constexpr size_t kLeastBytes = 64 << 20, kPageBytes = 4096;
  const auto bytes = tensor.tensor_data();
  if (bytes.size() < kLeastBytes) return;
  const size_t gap = -reinterpret_cast<uintptr_t>(bytes.data()) % kPageBytes;
  madvise(const_cast<char*>(bytes.data()) + gap, bytes.size() - gap, MADV_HUGEPAGE);
}

// Where an output goes, which may be over one of the `reusable` inputs.
template <typename T = float>
T* Output(tf::OpKernelContext* context, int index, const tf::TensorShape& shape,
          std::initializer_list<int> reusable = {}) {
  tf::Tensor* result = nullptr;
  Require(context->forward_input_or_allocate_output(reusable, index, shape, &result));
  PreferHugePages(*result);
  return DataOf<T>(*result);
}

// Sets the last output, which says whether all results are finite.
inline void OutputFlag(tf::OpKernelContext* context, bool finite) {
  // Not `tf::Tensor(finite)`, whose memory is less aligned than TensorFlow's own kernels demand.
  *Output<bool>(context, context->num_outputs() - 1, {}) = finite;
}

template <typename T>
T ScalarInput(tf::OpKernelContext* context, const char* name) {
  const tf::Tensor* tensor = nullptr;
  if (!context->input(name, &tensor).ok() || tensor->NumElements() != 1) {
    throw std::invalid_argument(std::string(name) + " must be a scalar");
  }
  return tensor->unaligned_flat<T>()(0);
}

}  // namespace gradwire
