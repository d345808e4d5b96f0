#include "kernels/dispatch.h"

#include <cstdlib>
#include <stdexcept>

namespace gradwire {
namespace {

bool HasAvx2() { return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("bmi2"); }

bool HasAvx512() {
  return HasAvx2() && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
         __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
}

}  // namespace

InstructionSet ChooseInstructionSet() {
  const char* setting = std::getenv("GRADWIRE_SIMD");
  const std::string limit = setting && *setting ? setting : "avx512";
  if (limit != "avx512" && limit != "avx2" && limit != "portable") {
    throw std::invalid_argument("GRADWIRE_SIMD is '" + limit + "'; use avx512, avx2 or portable");
  }
  if (limit == "avx512" && HasAvx512()) return {"avx512", avx512::MakeCodec, avx512::MakeLowRank};
  if (limit != "portable" && HasAvx2()) return {"avx2", avx2::MakeCodec, avx2::MakeLowRank};
  return {"portable", portable::MakeCodec, portable::MakeLowRank};
}

}  // namespace gradwire

// What Python asks of the kernels while it builds a graph, through ctypes.
#define GRADWIRE_EXPORT extern "C" __attribute__((visibility("default")))

// Null if $GRADWIRE_SIMD names no instruction set.
GRADWIRE_EXPORT const char* gradwire_instruction_set() {
  try {
    return gradwire::ChooseInstructionSet().name;
  } catch (const std::exception&) {
    return nullptr;
  }
}

// The bytes to plan with for one tensor, or -1 if the codec refuses the arguments.
GRADWIRE_EXPORT int64_t gradwire_expected_bytes(const char* codec, const double* params,
                                                size_t param_count, size_t size) {
  try {
    const auto made = gradwire::portable::MakeCodec(codec, {params, params + param_count});
    return size == 0 ? 0 : static_cast<int64_t>(made->ExpectedBytes(size));
  } catch (const std::exception&) {
    return -1;
  }
}
