// The work on PowerSGD's thin factors. It is a small share of the whole, and done in float64.
#include "kernels/low_rank.h"

#include <algorithm>
#include <cmath>
#include <vector>

#include "kernels/mixing.h"

namespace gradwire {
namespace {

// A smaller share of a column than this is float32's rounding, and has no direction worth sending.
constexpr double kNoise = 1e-6;

template <typename A, typename B>
double Dot(const A* a, const B* b, size_t length) {
  double sum = 0;
  for (size_t i = 0; i < length; ++i) sum += static_cast<double>(a[i]) * b[i];
  return sum;
}

template <typename T>
double Norm(const T* column, size_t length) {
  return std::sqrt(Dot(column, column, length));
}

template <typename T>
void Scale(const T* column, size_t length, double factor, float* target) {
  for (size_t i = 0; i < length; ++i) target[i] = static_cast<float>(column[i] * factor);
}

// Box and Muller's transform of the two halves of `bits`.
float Gaussian(uint64_t bits) {
  const auto uniform = [](uint64_t word) { return (static_cast<double>(word) + 0.5) / 4294967296; };
  const double radius = std::sqrt(-2 * std::log(uniform(bits >> 32)));
  return static_cast<float>(radius * std::cos(2 * M_PI * uniform(bits & 0xffffffff)));
}

}  // namespace

void Orthonormalise(float* columns, size_t count, size_t length) {
  std::vector<double> rest(length);
  for (size_t k = 0; k < count; ++k) {
    float* const column = columns + k * length;
    std::copy_n(column, length, rest.begin());
    // The earlier columns have been rounded, so one sweep leaves a little of them behind.
    for (int sweep = 0; sweep < 2; ++sweep) {
      for (const float* earlier = columns; earlier < column; earlier += length) {
        const double share = Dot(rest.data(), earlier, length);
        for (size_t i = 0; i < length; ++i) rest[i] -= share * earlier[i];
      }
    }
    const double left = Norm(rest.data(), length);
    Scale(rest.data(), length, left > kNoise * Norm(column, length) ? 1 / left : 0, column);
  }
}

void WarmStart(const float* last, size_t count, size_t length, uint64_t seed, float* columns) {
  for (size_t k = 0; k < count; ++k) {
    float* const column = columns + k * length;
    std::copy_n(last + k * length, length, column);
    if (std::all_of(column, column + length, [](float value) { return value == 0; })) {
      const uint64_t stream = Mix(Mix(seed) + k);
      for (size_t i = 0; i < length; ++i) column[i] = Gaussian(Mix(stream + i));
    }
    Scale(column, length, 1 / Norm(column, length), column);
  }
}

}  // namespace gradwire
