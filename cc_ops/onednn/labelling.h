// Our kernels for TensorFlow's own ops run only where a node carries one of our labels.
#pragma once

#include <stdexcept>
#include <string>

#include "ops/op_support.h"
#include "tensorflow/core/graph/graph.h"
#include "tensorflow/core/util/work_sharder.h"

namespace gradwire {

constexpr char kFloat32Label[] = "gradwire";
constexpr char kBfloat16Label[] = "gradwire_bf16";

// Each allows more than the one before. kernel_choice.py numbers them alike.
enum class Choice {
  kStock,
  // Kernels that keep exact zeros, NaNs and infinities where the stock ones have them.
  kOneDnn,
  // Also Winograd's algorithm.
  kWinograd,
};

// A session makes its kernels just after it has labelled them, so both see the same.
Choice Chosen();

bool IsOnCpu(const tf::Node& node);

inline bool HasAvx2() { return __builtin_cpu_supports("avx2"); }

// Whether a kernel can run a node. Any other is left to the stock kernel, with its errors.
using Accepts = bool(const tf::AttrSlice& attributes);

bool Offer(const char* op, const char* label, Accepts* accepts);

// The class has a static member `Accepts`.
#define GRADWIRE_OFFER(op, label, ...) GRADWIRE_OFFER_AT(__COUNTER__, op, label, __VA_ARGS__)
#define GRADWIRE_OFFER_AT(number, ...) GRADWIRE_OFFER_AS(number, __VA_ARGS__)
#define GRADWIRE_OFFER_AS(number, op, label, ...)                                     \
  REGISTER_KERNEL_BUILDER(Name(op).Device(tf::DEVICE_CPU).Label(label), __VA_ARGS__); \
  const bool is_offered_##number = Offer(op, label, __VA_ARGS__::Accepts)

// Whether images are NHWC, and the named steps or windows span rows and columns alone.
inline bool IsSpatial(const tf::AttrSlice& attributes, std::initializer_list<const char*> names) {
  for (const char* name : names) {
    const auto steps = AttributeOf<std::vector<tf::int32>>(attributes, name);
    if (steps.size() != 4 || steps[0] != 1 || steps[3] != 1) return false;
    if (steps[1] < 1 || steps[2] < 1) return false;
  }
  return AttributeOf<std::string>(attributes, "data_format") == "NHWC";
}

using Index = tf::int64;

// Calls work(begin, end) on parts of [0, count). An item takes about `cycles`.
inline void Share(tf::OpKernelContext* context, Index count, Index cycles,
                  const std::function<void(Index, Index)>& work) {
  const auto& pool = *context->device()->tensorflow_cpu_worker_threads();
  tf::Shard(pool.num_threads, pool.workers, count, cycles, work);
}

inline void Require(bool holds, const char* fault, const tf::TensorShape& one,
                    const tf::TensorShape& other) {
  if (holds) return;
  throw std::invalid_argument(std::string(fault) + ": " + one.DebugString() + " and " +
                              other.DebugString());
}

}  // namespace gradwire
