#include "support.h"

#include <cfloat>
#include <cmath>
#include <future>

namespace gradwire {
namespace {

float Element(Input input, Random* random) {
  const uint64_t bits = random->Next();
  const float uniform = static_cast<float>(bits >> 40) / (1 << 23) - 1;
  switch (input) {
    case Input::kSparse:
      return bits % 50 == 0 ? uniform : 0;
    case Input::kZero:
      return std::copysign(0.0f, uniform);
    case Input::kEqual:
      return -0.25f;
    case Input::kTiny:
      return uniform * 1e-42f;
    case Input::kHuge:
      return bits % 8 == 0 ? std::copysign(FLT_MAX, uniform) : uniform * FLT_MAX;
    case Input::kAnyScale:
      return std::ldexp(uniform, static_cast<int>(bits % 270) - 150);
    default:
      return uniform * uniform * uniform;
  }
}

}  // namespace

Values Generate(Input input, size_t size, Random* random) {
  Values values(size);
  for (float& value : values) value = Element(input, random);
  if (!IsFinite(input) && size > 0) {
    values[random->Below(2) ? size - 1 : random->Below(size)] =
        input == Input::kNan ? NAN : -INFINITY;
  }
  return values;
}

void Record(const Values& values, Bytes* record) {
  const auto* bytes = reinterpret_cast<const uint8_t*>(values.data());
  record->insert(record->end(), bytes, bytes + values.size() * sizeof(float));
}

void Threads::Run(size_t count, const std::function<void(size_t)>& task) const {
  std::vector<std::future<void>> parts;
  for (size_t part = 0; part < count; ++part) {
    parts.push_back(std::async(std::launch::async, task, part));
  }
  for (std::future<void>& part : parts) part.get();
}

}  // namespace gradwire
