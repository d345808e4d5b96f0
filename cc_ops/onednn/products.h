// Dense products through oneDNN, and convolutions as such products.
#pragma once

#include <algorithm>

#include "onednn/convolution.h"

namespace gradwire {

// A matrix, or a block of one. Its lines start `stride` apart, and are columns if it is transposed.
struct Factor {
  const float* data;
  int64_t stride;
  bool is_transposed = false;

  Factor From(int64_t row, int64_t column) const {
    const int64_t start = is_transposed ? column * stride + row : row * stride + column;
    return {data + start, stride, is_transposed};
  }
};

// Whether a small batch and its result are transposed, to spare oneDNN that of a large right
// factor.
bool TransposesProduct(int64_t rows, int64_t depth, int64_t columns);

// result[rows, columns] = left x right, or += that. No code is generated for a new shape.
void Multiply(Factor left, Factor right, float* result, int64_t rows, int64_t depth,
              int64_t columns, ThreadPool& pool, bool adds = false);

// Calls task(thread, i) for each i below `count`.
template <typename Task>
void ForEach(ThreadPool& pool, int64_t count, const Task& task) {
  const auto threads = static_cast<int>(std::min<int64_t>(count, pool.get_num_threads()));
  pool.parallel_for(threads, [&](int thread, int) {
    for (int64_t i = count * thread / threads; i < count * (thread + 1) / threads; ++i) {
      task(thread, i);
    }
  });
}

// Adds the bias, if there is one, to each row. It takes no ELU.
void Activate(float* values, int64_t rows, int64_t columns, const float* bias,
              Activation activation, ThreadPool& pool);

// The patches of a block of pixels are copied into a matrix. The filter is used as it lies.
namespace patches {

size_t WorkspaceBytes(const Geometry& geometry, int threads);

void Run(const ConvolutionKind& kind, const Geometry& geometry, const ConvolutionTensors& tensors,
         char* workspace, ThreadPool& pool);

}  // namespace patches
}  // namespace gradwire
