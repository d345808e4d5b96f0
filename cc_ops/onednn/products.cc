#include "onednn/products.h"

#include <memory>
#include <stdexcept>
#include <vector>

#include "oneapi/dnnl/dnnl_threadpool.h"

namespace gradwire {
namespace {

void Transpose(Factor from, int64_t rows, int64_t columns, float* to) {
  for (int64_t first = 0; first < rows; first += 16) {
    const int64_t end = std::min(rows, first + 16);
    for (int64_t column = 0; column < columns; ++column) {
      for (int64_t row = first; row < end; ++row)
        to[column * rows + row] = from.data[row * from.stride + column];
    }
  }
}

void Gemm(Factor left, Factor right, float* result, int64_t stride, int64_t rows, int64_t depth,
          int64_t columns, ThreadPool* pool, bool adds) {
  const dnnl_status_t status = dnnl_threadpool_interop_sgemm(
      left.is_transposed ? 'T' : 'N', right.is_transposed ? 'T' : 'N', rows, columns, depth, 1,
      left.data, left.stride, right.data, right.stride, adds ? 1 : 0, result, stride, pool);
  if (status == dnnl_out_of_memory) throw std::bad_alloc();
  if (status != dnnl_success) throw std::runtime_error("oneDNN has refused a product");
}

// With AVX2, oneDNN reads most factors in place. Lines that lie a multiple of 1 KiB apart then
// evict each other from the cache, which halves its speed. So it gets padded copies of such blocks.
constexpr int64_t kBlockRows = 1024, kBlockDepth = 256, kBlockColumns = 128, kPadding = 16;

bool IsCrowded(Factor factor) { return factor.stride % 256 == 0; }

// Takes its memory with the first block, which is the largest.
class PaddedCopy {
 public:
  Factor Of(Factor from, int64_t lines, int64_t length) {
    if (!room_) {
      stride_ = length + kPadding;
      room_.reset(new float[lines * stride_ + kPadding]);
    }
    float* aligned = room_.get() + -reinterpret_cast<uintptr_t>(room_.get()) % 64 / sizeof(float);
    for (int64_t line = 0; line < lines; ++line) {
      std::copy_n(from.data + line * from.stride, length, aligned + line * stride_);
    }
    return {aligned, stride_, from.is_transposed};
  }

 private:
  int64_t stride_ = 0;
  std::unique_ptr<float[]> room_;
};

bool GainsFromCopies(Factor left, Factor right, int64_t rows, int64_t depth, int64_t columns) {
  if (right.is_transposed || std::min(rows, depth) < 32 || HasAvx512()) return false;
  if (!left.is_transposed) return IsCrowded(right);
  // oneDNN makes copies itself once 1 / rows + 1 / columns is below 0.0038.
  const bool is_copied_anyway = rows * columns > 263 * (rows + columns);
  return !is_copied_anyway && (IsCrowded(left) || IsCrowded(right));
}

// On one thread.
void MultiplyCopies(Factor left, Factor right, float* result, int64_t stride, int64_t rows,
                    int64_t depth, int64_t columns, bool adds) {
  PaddedCopy left_copy, right_copy;
  for (int64_t row = 0; row < rows; row += kBlockRows) {
    const int64_t height = std::min(rows - row, kBlockRows);
    for (int64_t term = 0; term < depth; term += kBlockDepth) {
      const int64_t terms = std::min(depth - term, kBlockDepth);
      Factor block = left.From(row, term);
      if (left.is_transposed) block = left_copy.Of(block, terms, height);
      for (int64_t column = 0; column < columns; column += kBlockColumns) {
        const int64_t width = std::min(columns - column, kBlockColumns);
        Gemm(block, right_copy.Of(right.From(term, column), terms, width),
             result + row * stride + column, stride, height, terms, width, nullptr,
             adds || term > 0);
      }
    }
  }
}

}  // namespace

bool TransposesProduct(int64_t rows, int64_t depth, int64_t columns) {
  return rows >= 8 && rows <= 64 && columns >= 4 * rows && depth >= 64 &&
         depth * columns >= 1 << 18;
}

void Multiply(Factor left, Factor right, float* result, int64_t rows, int64_t depth,
              int64_t columns, ThreadPool& pool, bool adds) {
  if (right.is_transposed && !left.is_transposed && !adds &&
      TransposesProduct(rows, depth, columns)) {
    std::vector<float> room(static_cast<size_t>(rows * (depth + columns)));
    float *factor = room.data(), *product = factor + rows * depth;
    Transpose(left, rows, depth, factor);
    Multiply({right.data, right.stride}, {factor, rows}, product, columns, depth, rows, pool);
    return Transpose({product, rows}, columns, rows, result);
  }
  const int64_t strips = pool.get_in_parallel() ? 1 : pool.get_num_threads();
  if (columns < strips * kBlockColumns || !GainsFromCopies(left, right, rows, depth, columns)) {
    return Gemm(left, right, result, columns, rows, depth, columns, &pool, adds);
  }
  const int64_t width = (columns + strips * 16 - 1) / (strips * 16) * 16;
  ForEach(pool, (columns + width - 1) / width, [&](int, int64_t strip) {
    const int64_t column = strip * width;
    MultiplyCopies(left, right.From(0, column), result + column, columns, rows, depth,
                   std::min(width, columns - column), adds);
  });
}

// oneDNN's own ReLU makes 0 of a NaN, which would hide that a model has diverged.
void Activate(float* values, int64_t rows, int64_t columns, const float* bias,
              Activation activation, ThreadPool& pool) {
  const bool rectifies = activation == Activation::kRelu || activation == Activation::kRelu6;
  if (!bias && !rectifies) return;
  const float least = rectifies ? 0 : -__builtin_inff();
  const float most = activation == Activation::kRelu6 ? 6 : __builtin_inff();
  const auto clipped = [=](float value) { return std::min(std::max(value, least), most); };
  const int64_t parts = rows * columns < (1 << 17) ? 1 : pool.get_num_threads();
  ForEach(pool, parts, [=](int, int64_t part) {
    float *row = values + rows * part / parts * columns,
          *end = values + rows * (part + 1) / parts * columns;
    if (!bias) return void(std::transform(row, end, row, clipped));
    for (; row < end; row += columns) {
#pragma GCC ivdep
      for (int64_t column = 0; column < columns; ++column)
        row[column] = clipped(row[column] + bias[column]);
    }
  });
}

namespace patches {
namespace {

int64_t DepthOf(const Geometry& g) { return g.rows.filter * g.columns.filter * g.input_channels; }
int64_t PixelsOf(const Geometry& g) { return g.batch * g.rows.output * g.columns.output; }

// Then the images are the matrix.
bool IsPointwise(const Geometry& g) {
  const auto is_plain = [](const Axis& a) {
    return a.filter == 1 && a.stride == 1 && a.input == a.output;
  };
  return is_plain(g.rows) && is_plain(g.columns);
}

// It stays in the cache, unless the filter is so large that it should be read fewer times.
int64_t BlockOf(const Geometry& g, int threads) {
  const int64_t each =
      std::max(std::min<int64_t>(2 * g.output_channels, 512), (1 << 16) / DepthOf(g));
  return IsPointwise(g) ? PixelsOf(g) : std::min(PixelsOf(g), (each + 47) / 48 * 48 * threads);
}

// Calls visit(place in the patch, place in the images, length) for each run of a pixel's patch that
// is inside its image, and in a row of that for which is_own(row) holds.
template <typename IsOwn, typename Visit>
void ForRuns(const Geometry& g, int64_t pixel, const IsOwn& is_own, const Visit& visit) {
  const int64_t line = pixel / g.columns.output, image = line / g.rows.output,
                channels = g.input_channels;
  const int64_t top = (line - image * g.rows.output) * g.rows.stride - g.rows.before;
  const int64_t left = (pixel - line * g.columns.output) * g.columns.stride - g.columns.before;
  const int64_t taps_in_run = g.columns.dilation == 1 ? g.columns.filter : 1;
  for (int64_t y = 0, row = top; y < g.rows.filter; ++y, row += g.rows.dilation) {
    if (row < 0 || row >= g.rows.input || !is_own(image * g.rows.input + row)) continue;
    for (int64_t x = 0; x < g.columns.filter; x += taps_in_run) {
      const int64_t column = left + x * g.columns.dilation, begin = std::max<int64_t>(column, 0);
      const int64_t end = std::min(column + taps_in_run, g.columns.input);
      if (begin >= end) continue;
      visit((y * g.columns.filter + x + begin - column) * channels,
            ((image * g.rows.input + row) * g.columns.input + begin) * channels,
            (end - begin) * channels);
    }
  }
}

void Gather(const Geometry& g, const float* images, int64_t first, int64_t count, float* matrix,
            ThreadPool& pool) {
  const int64_t depth = DepthOf(g);
  ForEach(pool, count, [&](int, int64_t pixel) {
    float* patch = matrix + pixel * depth;
    int64_t filled = 0;
    ForRuns(
        g, first + pixel, [](int64_t) { return true; },
        [&](int64_t to, int64_t from, int64_t length) {
          std::fill(patch + filled, patch + to, 0.0f);
          std::copy_n(images + from, length, patch + to);
          filled = to + length;
        });
    std::fill(patch + filled, patch + depth, 0.0f);
  });
}

// Patches overlap, so each thread adds to rows of its own.
void Scatter(const Geometry& g, const float* matrix, int64_t first, int64_t count, float* images,
             ThreadPool& pool) {
  const int64_t depth = DepthOf(g);
  pool.parallel_for(pool.get_num_threads(), [&](int thread, int threads) {
    const auto is_own = [=](int64_t row) { return threads == 1 || row % threads == thread; };
    for (int64_t pixel = 0; pixel < count; ++pixel) {
      ForRuns(g, first + pixel, is_own, [&](int64_t from, int64_t to, int64_t length) {
#pragma GCC ivdep
        for (int64_t at = 0; at < length; ++at)
          images[to + at] += matrix[pixel * depth + from + at];
      });
    }
  });
}

}  // namespace

size_t WorkspaceBytes(const Geometry& g, int threads) {
  return IsPointwise(g) ? 0 : static_cast<size_t>(BlockOf(g, threads) * DepthOf(g)) * sizeof(float);
}

void Run(const ConvolutionKind& kind, const Geometry& g, const ConvolutionTensors& tensors,
         char* workspace, ThreadPool& pool) {
  const int64_t depth = DepthOf(g), outputs = g.output_channels,
                block = BlockOf(g, pool.get_num_threads());
  const bool copies = !IsPointwise(g), of_input = kind.unknown == Unknown::kInput;
  float* matrix = copies ? reinterpret_cast<float*>(workspace) : tensors.input;
  if (copies && of_input) {
    std::fill_n(tensors.input, g.batch * g.rows.input * g.columns.input * g.input_channels, 0.0f);
  }
  for (int64_t first = 0; first < PixelsOf(g); first += block) {
    const int64_t count = std::min(block, PixelsOf(g) - first);
    float* output = tensors.output + first * outputs;
    if (copies && !of_input) Gather(g, tensors.input, first, count, matrix, pool);
    if (kind.unknown == Unknown::kOutput) {
      Multiply({matrix, depth}, {tensors.filter, outputs}, output, count, depth, outputs, pool);
      Activate(output, count, outputs, tensors.bias, kind.activation, pool);
    } else if (of_input) {
      Multiply({output, outputs}, {tensors.filter, outputs, true}, matrix, count, outputs, depth,
               pool);
      if (copies) Scatter(g, matrix, first, count, tensors.input, pool);
    } else {
      Multiply({matrix, depth, true}, {output, outputs}, tensors.filter, depth, count, outputs,
               pool, first > 0);
    }
  }
}

}  // namespace patches
}  // namespace gradwire
