// After Lavin and Gray, "Fast Algorithms for Convolutional Neural Networks" (2015). A 6x6 patch d
// and a 3x3 filter g give the 4x4 tile A'[(G g G') * (B' d B)]A, where * is by element. Summed over
// the channels, that product is 36 independent matrix products, one for each plane.
#include "onednn/winograd.h"

#include <immintrin.h>

#include <algorithm>

#include "onednn/products.h"

#define GRADWIRE_INLINE inline __attribute__((always_inline))
#define GRADWIRE_UNROLL _Pragma("GCC unroll 12")

namespace gradwire {
namespace winograd {
namespace {

using Index = int64_t;
#ifdef __AVX512F__
constexpr Index kLanes = 16;
#else
constexpr Index kLanes = kFewestLanes;
#endif
using Vector = float __attribute__((vector_size(4 * kLanes), aligned(4), may_alias));

GRADWIRE_INLINE Vector Load(const float* from) { return *reinterpret_cast<const Vector*>(from); }
GRADWIRE_INLINE void Store(float* to, Vector value) { *reinterpret_cast<Vector*>(to) = value; }

constexpr Index kPlanes = 36;

// The polynomials are evaluated at 0, +-a, +-b and infinity. These round less than 1 and 2 do.
constexpr float kA = 0.625f, kB = 1.5f, kA2 = kA * kA, kB2 = kB * kB;
constexpr float kScale0 = 1 / (kA2 * kB2);
constexpr float kScaleA = 1 / (2 * kA2 * (kA2 - kB2)), kScaleB = 1 / (2 * kB2 * (kB2 - kA2));

// The five transforms along one axis.

struct OfPatch {  // B'
  enum { kFrom = 6, kTo = 6 };
  static GRADWIRE_INLINE void Apply(const Vector* d, Vector* to) {
    const Vector even_a = d[4] - kB2 * d[2], odd_a = d[3] - kB2 * d[1];
    const Vector even_b = d[4] - kA2 * d[2], odd_b = d[3] - kA2 * d[1];
    to[0] = d[4] + kA2 * kB2 * d[0] - (kA2 + kB2) * d[2];
    to[1] = even_a + kA * odd_a, to[2] = even_a - kA * odd_a;
    to[3] = even_b + kB * odd_b, to[4] = even_b - kB * odd_b;
    to[5] = d[5] + kA2 * kB2 * d[1] - (kA2 + kB2) * d[3];
  }
};

struct OfFilter {  // G
  enum { kFrom = 3, kTo = 6 };
  static GRADWIRE_INLINE void Apply(const Vector* g, Vector* to) {
    const Vector even_a = kScaleA * (g[0] + kA2 * g[2]), even_b = kScaleB * (g[0] + kB2 * g[2]);
    to[0] = kScale0 * g[0];
    to[1] = even_a + kScaleA * kA * g[1], to[2] = even_a - kScaleA * kA * g[1];
    to[3] = even_b + kScaleB * kB * g[1], to[4] = even_b - kScaleB * kB * g[1];
    to[5] = g[2];
  }
};

struct ToTile {  // A'
  enum { kFrom = 6, kTo = 4 };
  static GRADWIRE_INLINE void Apply(const Vector* m, Vector* to) {
    const Vector sum_a = m[1] + m[2], gap_a = m[1] - m[2], sum_b = m[3] + m[4], gap_b = m[3] - m[4];
    to[0] = m[0] + sum_a + sum_b;
    to[1] = kA * gap_a + kB * gap_b;
    to[2] = kA2 * sum_a + kB2 * sum_b;
    to[3] = m[5] + kA2 * kA * gap_a + kB2 * kB * gap_b;
  }
};

struct OfTile {  // A
  enum { kFrom = 4, kTo = 6 };
  static GRADWIRE_INLINE void Apply(const Vector* y, Vector* to) {
    const Vector even_a = y[0] + kA2 * y[2], odd_a = y[1] + kA2 * y[3];
    const Vector even_b = y[0] + kB2 * y[2], odd_b = y[1] + kB2 * y[3];
    to[0] = y[0];
    to[1] = even_a + kA * odd_a, to[2] = even_a - kA * odd_a;
    to[3] = even_b + kB * odd_b, to[4] = even_b - kB * odd_b;
    to[5] = y[3];
  }
};

struct ToFilter {  // G'
  enum { kFrom = 6, kTo = 3 };
  static GRADWIRE_INLINE void Apply(const Vector* u, Vector* to) {
    const Vector sum_a = kScaleA * (u[1] + u[2]), sum_b = kScaleB * (u[3] + u[4]);
    to[0] = kScale0 * u[0] + sum_a + sum_b;
    to[1] = kScaleA * kA * (u[1] - u[2]) + kScaleB * kB * (u[3] - u[4]);
    to[2] = u[5] + kA2 * sum_a + kB2 * sum_b;
  }
};

// Applies one down the columns and along the rows, to kLanes channels at once.
template <typename Along, typename Loader, typename Storer>
GRADWIRE_INLINE void Transform(const Loader& load, const Storer& store) {
  Vector half[Along::kTo][Along::kFrom], from[Along::kFrom], to[Along::kTo];
  GRADWIRE_UNROLL for (int x = 0; x < Along::kFrom; ++x) {
    GRADWIRE_UNROLL for (int y = 0; y < Along::kFrom; ++y) from[y] = load(y, x);
    Along::Apply(from, to);
    GRADWIRE_UNROLL for (int y = 0; y < Along::kTo; ++y) half[y][x] = to[y];
  }
  GRADWIRE_UNROLL for (int y = 0; y < Along::kTo; ++y) {
    Along::Apply(half[y], to);
    GRADWIRE_UNROLL for (int x = 0; x < Along::kTo; ++x) store(y, x, to[x]);
  }
}

// 36 matrices in the workspace.
struct Planes {
  // A cache line apart from a round stride, at which they would all share one set of the cache.
  Planes(float* start, Index rows, Index width)
      : data(start), columns(width), stride((rows * width + 31) / 32 * 32 + 16) {}

  Index size() const { return kPlanes * stride; }
  float* end() const { return data + size(); }
  float* plane(Index number) const { return data + number * stride; }

  auto Reader(Index row, Index column) const {
    return [at = data + row * columns + column, step = stride](int y, int x) {
      return Load(at + (6 * y + x) * step);
    };
  }

  auto Writer(Index row, Index column) const {
    return [at = data + row * columns + column, step = stride](int y, int x, Vector value) {
      Store(at + (6 * y + x) * step, value);
    };
  }

  float* data;
  Index columns, stride;
};

// NHWC images. The patch of the first tile starts `top` and `left` pixels outside.
struct Images {
  float* data;
  Index rows, columns, channels, top, left;
};

// Those that cover the images of a batch, in reading order.
struct Tiles {
  Tiles(Index batch, const Images& images)
      : down((images.rows + kTileSide - 1) / kTileSide),
        across((images.columns + kTileSide - 1) / kTileSide),
        count(batch * down * across) {}

  Index down, across, count;
};

// A tile's square of `side` pixels, which may reach beyond its image.
struct Window {
  Window(const Images& images, const Tiles& tiles, Index tile, Index side)
      : rows(images.rows),
        columns(images.columns),
        channels(images.channels),
        top(tile / tiles.across % tiles.down * kTileSide - images.top),
        left(tile % tiles.across * kTileSide - images.left),
        start(((tile / tiles.across / tiles.down * rows + top) * columns + left) * channels),
        is_whole(top >= 0 && left >= 0 && top + side <= rows && left + side <= columns) {}

  bool Has(int y, int x) const {
    return top + y >= 0 && top + y < rows && left + x >= 0 && left + x < columns;
  }
  Index At(int y, int x) const { return start + (y * columns + x) * channels; }

  Index rows, columns, channels, top, left, start;
  bool is_whole;
};

template <typename Along>
void Gather(const Images& images, const Tiles& tiles, Index tile, const Planes to, Index row) {
  const Window window(images, tiles, tile, Along::kFrom);
  for (Index channel = 0; channel < window.channels; channel += kLanes) {
    const float* data = images.data + channel;
    const auto load = [&](int y, int x) { return Load(data + window.At(y, x)); };
    const auto padded = [&](int y, int x) { return window.Has(y, x) ? load(y, x) : Vector{}; };
    if (window.is_whole) {
      Transform<Along>(load, to.Writer(row, channel));
    } else {
      Transform<Along>(padded, to.Writer(row, channel));
    }
  }
}

void Scatter(const Planes from, Index row, const float* bias, bool has_relu, const Images& images,
             const Tiles& tiles, Index tile) {
  const Window window(images, tiles, tile, kTileSide);
  const Vector least = Vector{} + (has_relu ? 0 : -__builtin_inff());
  for (Index channel = 0; channel < window.channels; channel += kLanes) {
    float* data = images.data + channel;
    const Vector shift = bias ? Load(bias + channel) : Vector{};
    // With the operands in this order, a NaN stays one.
    const auto store = [&](int y, int x, Vector value) {
      value += shift;
      Store(data + window.At(y, x), least > value ? least : value);
    };
    const auto clipped = [&](int y, int x, Vector value) {
      if (window.Has(y, x)) store(y, x, value);
    };
    if (window.is_whole) {
      Transform<ToTile>(from.Reader(row, channel), store);
    } else {
      Transform<ToTile>(from.Reader(row, channel), clipped);
    }
  }
}

// result = left x right, or += that. `right` is dense, with `columns` columns.
struct Product {
  const float* left;
  Index row_step, depth_step;
  const float* right;
  float* result;
  Index result_step;
  Index rows, depth, columns;
  bool adds;
};

template <int kRows, int kVectors>
void MultiplyCorner(const Product& product, Index row, Index column) {
  const Index columns = product.columns, row_step = product.row_step,
              result_step = product.result_step;
  const float* left = product.left + row * row_step;
  const float* right = product.right + column;
  float* result = product.result + row * result_step + column;
  Vector sums[kRows][kVectors];
  GRADWIRE_UNROLL for (int r = 0; r < kRows; ++r) {
    GRADWIRE_UNROLL for (int v = 0; v < kVectors; ++v) {
      sums[r][v] = product.adds ? Load(result + r * result_step + v * kLanes) : Vector{};
    }
  }
  const Index depth_step = product.depth_step;
  for (Index steps = product.depth; steps > 0; --steps, left += depth_step, right += columns) {
    Vector line[kVectors];
    GRADWIRE_UNROLL for (int v = 0; v < kVectors; ++v) line[v] = Load(right + v * kLanes);
    GRADWIRE_UNROLL for (int r = 0; r < kRows; ++r) {
      const float factor = left[r * row_step];
      GRADWIRE_UNROLL for (int v = 0; v < kVectors; ++v) { sums[r][v] += factor * line[v]; }
    }
  }
  GRADWIRE_UNROLL for (int r = 0; r < kRows; ++r) {
    GRADWIRE_UNROLL for (int v = 0; v < kVectors; ++v) {
      Store(result + r * result_step + v * kLanes, sums[r][v]);
    }
  }
}

// Twelve sums fill the registers, and fewer than eight leave the multipliers idle.
template <int kVectors>
void MultiplyColumns(const Product& product, Index column) {
  const Index rows = product.rows;
  Index row = 0;
  for (; kVectors == 1 && rows - row >= 8; row += 8) MultiplyCorner<8, 1>(product, row, column);
  for (; kVectors != 3 && rows - row >= 6 && rows - row != 8; row += 6) {
    MultiplyCorner<6, kVectors>(product, row, column);
  }
  for (; rows - row >= 4; row += 4) MultiplyCorner<4, kVectors>(product, row, column);
  for (; rows - row >= 2; row += 2) MultiplyCorner<2, kVectors>(product, row, column);
  if (row < rows) MultiplyCorner<1, kVectors>(product, row, column);
}

void Multiply(const Product& product) {
  if (product.columns == kLanes) return MultiplyColumns<1>(product, 0);
  Index column = 0;
  // AVX-512 has twice the registers.
  for (; kLanes == 16 && product.columns % (4 * kLanes) == 0 && column < product.columns;
       column += 4 * kLanes) {
    MultiplyColumns<4>(product, column);
  }
  for (; column < product.columns; column += 2 * kLanes) {
    if (product.columns - column == 3 * kLanes) return MultiplyColumns<3>(product, column);
    MultiplyColumns<2>(product, column);
  }
}

// A square of 8 x 8.
GRADWIRE_INLINE void Transpose(const float* from, Index stride, float (*to)[kLanes], Index column) {
  __m256 pairs[8], fours[8];
  GRADWIRE_UNROLL for (int i = 0; i < 8; i += 2) {
    const __m256 one = _mm256_loadu_ps(from + i * stride);
    const __m256 two = _mm256_loadu_ps(from + (i + 1) * stride);
    pairs[i] = _mm256_unpacklo_ps(one, two), pairs[i + 1] = _mm256_unpackhi_ps(one, two);
  }
  GRADWIRE_UNROLL for (int i = 0; i < 8; i += 2) {
    const int first = i / 4 * 4 + i / 2 % 2;
    fours[i] = _mm256_shuffle_ps(pairs[first], pairs[first + 2], 0x44);
    fours[i + 1] = _mm256_shuffle_ps(pairs[first], pairs[first + 2], 0xEE);
  }
  GRADWIRE_UNROLL for (int i = 0; i < 4; ++i) {
    _mm256_storeu_ps(to[i] + column, _mm256_permute2f128_ps(fours[i], fours[i + 4], 0x20));
    _mm256_storeu_ps(to[i + 4] + column, _mm256_permute2f128_ps(fours[i], fours[i + 4], 0x31));
  }
}

// A filter, or its part for some of the input's channels.
struct Taps {
  float* At(int tap, Index input, Index output) const {
    return data + tap * step + input * outputs + output;
  }
  Taps Slice(Index first, Index most) const {
    return {At(0, first, 0), std::min(most, inputs - first), outputs, step};
  }

  float* data;
  Index inputs, outputs, step;
};

Planes TransformFilter(const Taps filter, float* room, ThreadPool& pool) {
  const Planes to(room, filter.inputs, filter.outputs);
  ForEach(pool, filter.inputs, [=](int, Index input) {
    for (Index output = 0; output < filter.outputs; output += kLanes) {
      Transform<OfFilter>([&](int y, int x) { return Load(filter.At(3 * y + x, input, output)); },
                          to.Writer(input, output));
    }
  });
  return to;
}

// The input's gradient is a convolution too, with the filter turned round and its channels swapped.
Planes TransformTurnedFilter(const Taps filter, float* room, ThreadPool& pool) {
  const Planes to(room, filter.outputs, filter.inputs);
  ForEach(pool, filter.outputs / 8, [=](int, Index group) {
    for (Index input = 0; input < filter.inputs; input += kLanes) {
      alignas(64) float taps[9][8][kLanes];
      for (int tap = 0; tap < 9; ++tap) {
        for (Index lane = 0; lane < kLanes; lane += 8) {
          Transpose(filter.At(tap, input + lane, group * 8), filter.outputs, taps[8 - tap], lane);
        }
      }
      for (Index output = 0; output < 8; ++output) {
        Transform<OfFilter>([&](int y, int x) { return Load(taps[3 * y + x][output]); },
                            to.Writer(group * 8 + output, input));
      }
    }
  });
  return to;
}

void TransformToFilter(const Planes sums, const Taps gradient, ThreadPool& pool) {
  ForEach(pool, gradient.inputs, [=](int, Index input) {
    for (Index output = 0; output < gradient.outputs; output += kLanes) {
      Transform<ToFilter>(sums.Reader(input, output), [&](int y, int x, Vector value) {
        Store(gradient.At(3 * y + x, input, output), value);
      });
    }
  });
}

// The images that are read as patches, those that are cut into tiles, and the room for both.
struct Layout {
  Layout(Unknown unknown, const Geometry& g, const ConvolutionTensors& tensors, int threads)
      : patched{tensors.input, g.rows.input, g.columns.input, g.input_channels, 0, 0},
        tiled{tensors.output, g.rows.output, g.columns.output, g.output_channels, 0, 0},
        tiles(g.batch, unknown == Unknown::kInput ? patched : tiled) {
    if (unknown == Unknown::kInput) std::swap(patched, tiled);
    patched.top = unknown == Unknown::kInput ? 2 - g.rows.before : g.rows.before;
    patched.left = unknown == Unknown::kInput ? 2 - g.columns.before : g.columns.before;
    // A block's planes should stay in the second-level cache, unless the filter's cannot either.
    const Index most = patched.channels * tiled.channels > 64 * 64 ? 48 : 24;
    if (unknown == Unknown::kFilter) {
      block = std::min(tiles.count, threads == 1 ? Index{48} : 192 * threads), copies = 1;
    } else {
      block = std::min(most, (tiles.count + threads - 1) / threads), copies = threads;
    }
    // A lone block uses each of the filter's planes once, so they are made slice by slice, and
    // never leave the cache. That changes no sum's order.
    is_sliced = threads == 1 && block == tiles.count;
    const Index fitting = std::max<Index>(1, 256 / g.output_channels) * 16;
    slice = is_sliced ? std::min(fitting, g.input_channels) : g.input_channels;
    filter_size = Planes(nullptr, slice, g.output_channels).size();
  }

  Planes Patches(float* start) const { return {start, block, patched.channels}; }
  Planes Sums(float* start) const { return {start, block, tiled.channels}; }
  Index block_size() const { return Patches(nullptr).size() + Sums(nullptr).size(); }

  Images patched, tiled;
  Tiles tiles;
  Index block, copies;
  bool is_sliced;
  Index slice;  // How many of the input's channels have their planes of the filter at a time.
  Index filter_size;
};

void Convolve(const Layout& l, const ConvolutionKind& kind, const Taps filter, const float* bias,
              float* workspace, ThreadPool& pool) {
  const bool of_input = kind.unknown == Unknown::kInput;
  const bool has_relu = kind.activation == Activation::kRelu;
  const auto transform = of_input ? TransformTurnedFilter : TransformFilter;
  Planes whole(workspace, 0, 0);
  if (!l.is_sliced) whole = transform(filter, workspace, pool);
  ForEach(pool, (l.tiles.count + l.block - 1) / l.block, [&](int thread, Index block) {
    const Planes patches = l.Patches(workspace + l.filter_size + thread * l.block_size());
    const Planes sums = l.Sums(patches.end());
    const Index first = block * l.block, count = std::min(l.block, l.tiles.count - first);
    for (Index i = 0; i < count; ++i) Gather<OfPatch>(l.patched, l.tiles, first + i, patches, i);
    for (Index input = 0; input < filter.inputs; input += l.slice) {
      const Taps slice = filter.Slice(input, l.slice);
      const Planes right = l.is_sliced ? transform(slice, workspace, pool) : whole;
      const Index depth = of_input ? slice.outputs : slice.inputs;
      const Index first_term = of_input ? 0 : input, first_sum = of_input ? input : 0;
      for (Index p = 0; p < kPlanes; ++p) {
        Multiply({patches.plane(p) + first_term, patches.columns, 1, right.plane(p),
                  sums.plane(p) + first_sum, sums.columns, count, depth, right.columns,
                  first_term > 0});
      }
    }
    for (Index i = 0; i < count; ++i) Scatter(sums, i, bias, has_relu, l.tiled, l.tiles, first + i);
  });
}

void FilterGradient(const Layout& l, const Taps gradient, float* workspace, ThreadPool& pool) {
  const Planes sums(workspace, l.slice, gradient.outputs);
  const Planes patches = l.Patches(sums.end()), tiles = l.Sums(patches.end());
  for (Index first = 0; first < l.tiles.count; first += l.block) {
    const Index count = std::min(l.block, l.tiles.count - first);
    ForEach(pool, count, [&](int, Index i) {
      Gather<OfPatch>(l.patched, l.tiles, first + i, patches, i);
      Gather<OfTile>(l.tiled, l.tiles, first + i, tiles, i);
    });
    for (Index input = 0; input < gradient.inputs; input += l.slice) {
      const Taps slice = gradient.Slice(input, l.slice);
      ForEach(pool, kPlanes, [&](int, Index p) {
        Multiply({patches.plane(p) + input, 1, patches.columns, tiles.plane(p), sums.plane(p),
                  sums.columns, slice.inputs, count, slice.outputs, first > 0});
      });
      if (first + count == l.tiles.count) TransformToFilter(sums, slice, pool);
    }
  }
}

void RunOnWholeLanes(const ConvolutionKind& kind, const Geometry& g,
                     const ConvolutionTensors& tensors, float* workspace, ThreadPool& pool) {
  const Layout layout(kind.unknown, g, tensors, pool.get_num_threads());
  const Taps filter{tensors.filter, g.input_channels, g.output_channels,
                    g.input_channels * g.output_channels};
  if (kind.unknown == Unknown::kFilter) return FilterGradient(layout, filter, workspace, pool);
  Convolve(layout, kind, filter, tensors.bias, workspace, pool);
}

// Output channels of zeros fill the last vector, in copies of the filter, the output and the bias.
struct Padding {
  explicit Padding(const Geometry& g)
      : padded(g),
        filter_rows(9 * g.input_channels),
        output_rows(g.batch * g.rows.output * g.columns.output) {
    padded.output_channels = (g.output_channels + kLanes - 1) / kLanes * kLanes;
    const bool is_needed = padded.output_channels != g.output_channels;
    size = is_needed ? (filter_rows + output_rows + 1) * padded.output_channels : 0;
  }

  Geometry padded;
  Index filter_rows, output_rows, size;
};

void CopyRows(const float* from, Index from_width, float* to, Index to_width, Index rows) {
  const Index shared = std::min(from_width, to_width);
  for (Index row = 0; row < rows; ++row, from += from_width, to += to_width) {
    if (to_width > shared) Store(to + to_width - kLanes, Vector{});
    std::copy_n(from, shared, to);
  }
}

size_t WorkspaceBytes(Unknown unknown, const Geometry& geometry, int threads) {
  const Padding padding(geometry);
  const Layout layout(unknown, padding.padded, {}, threads);
  const Index floats = layout.filter_size + layout.copies * layout.block_size();
  return static_cast<size_t>(padding.size + floats) * sizeof(float);
}

void Run(const ConvolutionKind& kind, const Geometry& geometry, const ConvolutionTensors& tensors,
         char* workspace, ThreadPool& pool) {
  const Padding p(geometry);
  float* room = reinterpret_cast<float*>(workspace);
  if (p.size == 0) return RunOnWholeLanes(kind, geometry, tensors, room, pool);
  const Index narrow = geometry.output_channels, wide = p.padded.output_channels;
  float *filter = room, *output = filter + p.filter_rows * wide;
  float* bias = tensors.bias ? output + p.output_rows * wide : nullptr;
  const bool of_filter = kind.unknown == Unknown::kFilter;
  const bool is_forward = kind.unknown == Unknown::kOutput;
  if (bias) CopyRows(tensors.bias, narrow, bias, wide, 1);
  if (!of_filter) CopyRows(tensors.filter, narrow, filter, wide, p.filter_rows);
  if (!is_forward) CopyRows(tensors.output, narrow, output, wide, p.output_rows);
  RunOnWholeLanes(kind, p.padded, {tensors.input, filter, output, bias}, room + p.size, pool);
  if (of_filter) CopyRows(filter, wide, tensors.filter, narrow, p.filter_rows);
  if (is_forward) CopyRows(output, wide, tensors.output, narrow, p.output_rows);
}

}  // namespace

#ifdef __AVX512F__
const Kernel kAvx512{WorkspaceBytes, Run};
#else
const Kernel kAvx2{WorkspaceBytes, Run};
#endif

}  // namespace winograd
}  // namespace gradwire
