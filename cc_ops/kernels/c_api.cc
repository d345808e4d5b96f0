// What Python asks of the kernels while it builds a graph, through ctypes.
#include <exception>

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
