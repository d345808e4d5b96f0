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
