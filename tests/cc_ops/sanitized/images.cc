#include "kernels/images.h"

#include "support.h"

namespace gradwire {

// A uniform image stays uniform at any size, and nothing outside it is touched.
size_t CheckResampling() {
  Random random;
  constexpr size_t kCases = 500;
  for (size_t number = 0; number < kCases; ++number) {
    const auto side = [&] { return 1 + random.Below(number % 2 ? 4 : 40); };
    Resampling plan{side(), side(), 1 + 2 * random.Below(2), side(), number % 3 == 0, {}, 2};
    for (size_t channel = 0; channel < 3; ++channel) plan.mix[channel][channel] = 1;
    Describe("resampling " + std::to_string(number));
    const size_t given = plan.height * plan.width * plan.channels;
    Bytes bytes(plan.size * plan.size * plan.channels);
    Values floats(bytes.size());
    Resample(plan, Bytes(given, 254).data(), bytes.data());
    Resample(plan, Values(given, 254).data(), floats.data());
    Require(bytes == Bytes(bytes.size(), 255), "bytes stop at white");
    Require(floats == Values(floats.size(), 256), "floats go beyond white");
    const float offsets[] = {1, 1, 1};
    ScaleBytes(bytes.data(), bytes.size(), 2, offsets, floats.data());
    Require(floats == Values(floats.size(), 511), "every byte is scaled");
  }
  return kCases;
}

}  // namespace gradwire
