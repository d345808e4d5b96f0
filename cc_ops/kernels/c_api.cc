// What Python asks of the kernels while it builds a graph, through ctypes.
#include <exception>

#include "kernels/bucket.h"
#include "kernels/dispatch.h"

#define GRADWIRE_EXPORT extern "C" __attribute__((visibility("default")))

// Null if $GRADWIRE_SIMD names no instruction set.
GRADWIRE_EXPORT const char* gradwire_instruction_set() {
  try {
    return gradwire::ChooseInstructionSet().name;
  } catch (const std::exception&) {
    return nullptr;
  }
}

// The most bytes that a codec writes for one tensor, or -1 if it refuses the arguments.
GRADWIRE_EXPORT int64_t gradwire_max_bytes(const char* codec, const double* params,
                                           size_t param_count, size_t size) {
  try {
    const gradwire::Bucket bucket(gradwire::portable::MakeCodec, codec,
                                  {params, params + param_count}, gradwire::Transport::kSummed,
                                  {size});
    return static_cast<int64_t>(bucket.max_bytes());
  } catch (const std::exception&) {
    return -1;
  }
}
