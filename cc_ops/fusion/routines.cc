#include "fusion/routines.h"

#include <immintrin.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <type_traits>
#include <unordered_map>
#include <vector>

#include "Eigen/Core"
#include "unsupported/Eigen/SpecialFunctions"

#define GRADWIRE_EACH(at, end) \
  _Pragma("GCC ivdep") _Pragma("GCC unroll 4") for (Index at = 0; at < (end); ++at)

namespace gradwire {
namespace fusion {
namespace {

namespace eigen = Eigen::internal;

using Vector = __m256;
constexpr Index kLanes = 8, kMostTerms = 1024;

Vector Load(const float* from) { return _mm256_loadu_ps(from); }
Vector Filled(float value) { return _mm256_set1_ps(value); }
size_t Bytes(Index floats) { return static_cast<size_t>(floats) * sizeof(float); }

template <float Function(float)>
void Map(const Tile& tile) {
  float* to = tile.to;
  const float* x = tile.from[0];
  const Index count = tile.count;
  GRADWIRE_EACH(at, count) to[at] = Function(x[at]);
}

// For a function of whole vectors. The rest takes the same path, so that it rounds alike.
template <typename Function>
void MapVectors(const float* x, float* to, Index count, const Function& function) {
  Index at = 0;
#pragma GCC unroll 2
  for (; at + kLanes <= count; at += kLanes) _mm256_storeu_ps(to + at, function(Load(x + at)));
  if (at == count) return;
  Vector rest{};
  std::memcpy(&rest, x + at, Bytes(count - at));
  rest = function(rest);
  std::memcpy(to + at, &rest, Bytes(count - at));
}

template <Vector Function(Vector)>
void MapVectors(const Tile& tile) {
  MapVectors(tile.from[0], tile.to, tile.count, [](Vector x) { return Function(x); });
}

// Gives the stock bits: Eigen approximates in a tensor's whole vectors, and is exact after them.
template <template <typename> class Functor>
void MapAsEigen(const Tile& tile) {
  const Functor<float> functor;
  const Index before_rest = tile.total - tile.total % kLanes - tile.first;
  const Index approximate = std::min(tile.count, std::max<Index>(before_rest, 0));
  MapVectors(tile.from[0], tile.to, approximate, [&](Vector x) { return functor.packetOp(x); });
  for (Index at = approximate; at < tile.count; ++at) tile.to[at] = functor(tile.from[0][at]);
}

float Same(float x) { return x; }
float Abs(float x) { return std::fabs(x); }
float Square(float x) { return x * x; }
float Reciprocal(float x) { return 1 / x; }
float Floor(float x) { return std::floor(x); }
float Sign(float x) { return (x > 0 ? 1.0f : 0.0f) - (x < 0 ? 1.0f : 0.0f); }
float Erf(float x) { return std::erf(x); }
float Not(float x) { return 1 - x; }
float IsFinite(float x) { return x - x == 0 ? 1 : 0; }
float IsNan(float x) { return x != x ? 1 : 0; }

// These instructions make 0 of a denormal, as in the stock kernels.
Vector Relu(Vector x) { return eigen::pmax(x, Filled(0)); }
Vector Relu6(Vector x) { return eigen::pmin(Relu(x), Filled(6)); }

Vector Elu(Vector x) { return x < 0 ? eigen::pexp(x) - 1 : x; }

// The stock kernel changes its formula where a term of ln(1 + e^x) no longer counts.
Vector Softplus(Vector x) {
  const float far = -(std::log(std::numeric_limits<float>::epsilon()) + 2);
  const Vector power = eigen::pexp(x);
  return x > far ? x : x >= -far ? eigen::plog(power + 1) : power;
}

template <float Function(float, float), Scalar kScalar>
void Combine(const Tile& tile) {
  float* to = tile.to;
  const float *x = tile.from[0], *y = tile.from[1];
  const float left = *x, right = *y;
  const Index count = tile.count;
  GRADWIRE_EACH(at, count) {
    to[at] = Function(kScalar == Scalar::kLeft ? left : x[at],
                      kScalar == Scalar::kRight ? right : y[at]);
  }
}

template <float Function(float, float)>
std::array<Routine*, 3> Combining() {
  return {Combine<Function, Scalar::kNeither>, Combine<Function, Scalar::kLeft>,
          Combine<Function, Scalar::kRight>};
}

float Add(float x, float y) { return x + y; }
float Sub(float x, float y) { return x - y; }
float Mul(float x, float y) { return x * y; }
float Div(float x, float y) { return x / y; }
float DivNoNan(float x, float y) { return y == 0 ? 0 : x / y; }
float Maximum(float x, float y) { return std::max(x, y); }
float Minimum(float x, float y) { return std::min(x, y); }
float SquaredDifference(float x, float y) { return Square(x - y); }
float Cube(float x) { return x * x * x; }
float Pow(float x, float y) { return y == 2 ? Square(x) : y == 3 ? Cube(x) : std::pow(x, y); }
float Greater(float x, float y) { return x > y ? 1 : 0; }
float GreaterEqual(float x, float y) { return x >= y ? 1 : 0; }
float Less(float x, float y) { return Greater(y, x); }
float LessEqual(float x, float y) { return GreaterEqual(y, x); }
float Equal(float x, float y) { return x == y ? 1 : 0; }
float NotEqual(float x, float y) { return x != y ? 1 : 0; }
float LeakyRelu(float x, float slope) { return x > 0 ? x : x * slope; }

// In those of activations, `x` is the forward op's input, and `y` its output.
float ReluGrad(float dy, float x) { return dy * Greater(x, 0); }
float Relu6Grad(float dy, float x) { return dy * (Greater(x, 0) * Less(x, 6)); }
float EluGrad(float dy, float y) { return dy * (y < 0 ? y + 1 : 1); }
float TanhGrad(float y, float dy) { return dy * (1 - y * y); }
float SigmoidGrad(float y, float dy) { return dy * (y * (1 - y)); }
float SqrtGrad(float y, float dy) { return dy == 0 ? 0 : dy * (0.5f / y); }
float RsqrtGrad(float y, float dy) {
  return dy == 0 || dy * y == 0 ? 0 : (dy * y) * (-0.5f * (y * y));
}

void PowOfScalar(const Tile& tile) {
  const float exponent = *tile.from[1];
  (exponent == 2 ? Map<Square> : exponent == 3 ? Map<Cube> : Combine<Pow, Scalar::kRight>)(tile);
}

// Calls work(width), with a short width as a constant, for which the compiler can unroll.
template <typename Work>
void WithWidth(Index width, const Work& work) {
  switch (width) {
    case 1:
      return work(std::integral_constant<Index, 1>());
    case 2:
      return work(std::integral_constant<Index, 2>());
    case 3:
      return work(std::integral_constant<Index, 3>());
    case 4:
      return work(std::integral_constant<Index, 4>());
    case 8:
      return work(std::integral_constant<Index, 8>());
    case 16:
      return work(std::integral_constant<Index, 16>());
    default:
      return work(width);
  }
}

// Without a call, which would cost a short row more than its values. The last run overlaps.
inline void CopyRow(const float* from, float* to, Index width) {
  if (width > 32 * kLanes) return void(std::memcpy(to, from, Bytes(width)));
  if (width >= kLanes) {
    for (Index at = 0; at < width - kLanes; at += kLanes)
      _mm256_storeu_ps(to + at, Load(from + at));
    _mm256_storeu_ps(to + width - kLanes, Load(from + width - kLanes));
  } else if (width >= 4) {
    _mm_storeu_ps(to, _mm_loadu_ps(from));
    _mm_storeu_ps(to + width - 4, _mm_loadu_ps(from + width - 4));
  } else {
    to[0] = from[0], to[width / 2] = from[width / 2], to[width - 1] = from[width - 1];
  }
}

void CopyRows(const float* from, Index from_step, float* to, Index to_step, Index rows,
              Index width) {
  WithWidth(width, [=](auto known) {
    for (Index row = 0; row < rows; ++row)
      CopyRow(from + row * from_step, to + row * to_step, known);
  });
}

struct Adding {
  static constexpr float kStart = 0;
  template <typename T>
  static T Apply(T result, T x) {
    return result + x;
  }
};

// These two pass over a NaN, as the stock kernels do.
struct Largest {
  static constexpr float kStart = -__builtin_inff();
  template <typename T>
  static T Apply(T result, T x) {
    return x > result ? x : result;
  }
};

struct Smallest {
  static constexpr float kStart = __builtin_inff();
  template <typename T>
  static T Apply(T result, T x) {
    return x < result ? x : result;
  }
};

template <typename By>
inline float ReduceRow(const float* row, Index width) {
  float result = By::kStart;
  Index at = 0;
  if (width >= kLanes) {
    Vector even = Filled(By::kStart), odd = even;
    for (; at + 2 * kLanes <= width; at += 2 * kLanes) {
      even = By::Apply(even, Load(row + at)), odd = By::Apply(odd, Load(row + at + kLanes));
    }
    if (at + kLanes <= width) even = By::Apply(even, Load(row + at)), at += kLanes;
    const Vector eight = By::Apply(even, odd);
    const __m128 four = By::Apply(_mm256_castps256_ps128(eight), _mm256_extractf128_ps(eight, 1));
    const __m128 two = By::Apply(four, _mm_movehl_ps(four, four));
    result = By::Apply(two[0], two[1]);
  }
  for (; at < width; ++at) result = By::Apply(result, row[at]);
  return result;
}

template <typename By, int kVectors>
void ReduceColumns(const float* from, float* to, Index count, Index inner) {
  Vector results[kVectors];
  for (Vector& result : results) result = Filled(By::kStart);
  for (Index row = 0; row < count; ++row, from += inner) {
    for (int v = 0; v < kVectors; ++v) results[v] = By::Apply(results[v], Load(from + v * kLanes));
  }
  for (int v = 0; v < kVectors; ++v) _mm256_storeu_ps(to + v * kLanes, results[v]);
}

template <typename By>
void Reduce(const float* from, float* to, Index rows, Index count, Index inner) {
  // So many terms in turn would lose digits.
  if (count > kMostTerms) {
    std::vector<float> later(static_cast<size_t>(inner));
    for (Index row = 0; row < rows; ++row, from += count * inner, to += inner) {
      Reduce<By>(from, to, 1, count / 2, inner);
      Reduce<By>(from + count / 2 * inner, later.data(), 1, count - count / 2, inner);
      std::transform(later.begin(), later.end(), to, to, By::template Apply<float>);
    }
    return;
  }
  if (inner == 1) {
    return WithWidth(count, [=](auto width) {
#pragma GCC ivdep
      for (Index row = 0; row < rows; ++row) to[row] = ReduceRow<By>(from + row * width, width);
    });
  }
  for (Index row = 0; row < rows; ++row, from += count * inner, to += inner) {
    Index at = 0;
    for (; at + 4 * kLanes <= inner; at += 4 * kLanes) {
      ReduceColumns<By, 4>(from + at, to + at, count, inner);
    }
    for (; inner >= kLanes && at < inner; at += kLanes) {
      at = std::min(at, inner - kLanes);
      ReduceColumns<By, 1>(from + at, to + at, count, inner);
    }
    for (; at < inner; ++at) {
      float result = By::kStart;
      for (Index term = 0; term < count; ++term)
        result = By::Apply(result, from[term * inner + at]);
      to[at] = result;
    }
  }
}

template <typename By>
void ReduceTile(const Tile& tile) {
  Reduce<By>(tile.from[0], tile.to, tile.count, tile.sides[0], tile.sides[1]);
}

}  // namespace

Routine* Unary(const std::string& op) {
  static const auto* routines = new std::unordered_map<std::string, Routine*>{
      {"Abs", Map<Abs>},
      {"Elu", MapVectors<Elu>},
      {"Erf", Map<Erf>},
      {"Exp", MapAsEigen<eigen::scalar_exp_op>},
      {"Floor", Map<Floor>},
      {"IsFinite", Map<IsFinite>},
      {"IsNan", Map<IsNan>},
      {"Log", MapAsEigen<eigen::scalar_log_op>},
      {"Log1p", MapAsEigen<eigen::scalar_log1p_op>},
      {"LogicalNot", Map<Not>},
      {"Neg", MapAsEigen<eigen::scalar_opposite_op>},
      {"Reciprocal", Map<Reciprocal>},
      {"Relu", MapVectors<Relu>},
      {"Relu6", MapVectors<Relu6>},
      {"Rsqrt", MapAsEigen<eigen::scalar_rsqrt_op>},
      {"Sigmoid", MapAsEigen<eigen::scalar_logistic_op>},
      {"Sign", Map<Sign>},
      {"Snapshot", Map<Same>},
      {"Softplus", MapVectors<Softplus>},
      {"Sqrt", MapAsEigen<eigen::scalar_sqrt_op>},
      {"Square", Map<Square>},
      {"Tanh", MapAsEigen<eigen::scalar_tanh_op>},
  };
  const auto found = routines->find(op);
  return found == routines->end() ? nullptr : found->second;
}

Routine* Binary(const std::string& op, Scalar scalar) {
  static const auto* routines = new std::unordered_map<std::string, std::array<Routine*, 3>>{
      {"Add", Combining<Add>()},
      {"AddV2", Combining<Add>()},
      {"Div", Combining<Div>()},
      {"DivNoNan", Combining<DivNoNan>()},
      {"EluGrad", Combining<EluGrad>()},
      {"Equal", Combining<Equal>()},
      {"Greater", Combining<Greater>()},
      {"GreaterEqual", Combining<GreaterEqual>()},
      {"LeakyRelu", Combining<LeakyRelu>()},
      {"Less", Combining<Less>()},
      {"LessEqual", Combining<LessEqual>()},
      {"LogicalAnd", Combining<Mul>()},
      {"LogicalOr", Combining<Maximum>()},
      {"Maximum", Combining<Maximum>()},
      {"Minimum", Combining<Minimum>()},
      {"Mul", Combining<Mul>()},
      {"NotEqual", Combining<NotEqual>()},
      {"Pow", {Combine<Pow, Scalar::kNeither>, Combine<Pow, Scalar::kLeft>, PowOfScalar}},
      {"RealDiv", Combining<Div>()},
      {"Relu6Grad", Combining<Relu6Grad>()},
      {"ReluGrad", Combining<ReluGrad>()},
      {"RsqrtGrad", Combining<RsqrtGrad>()},
      {"SigmoidGrad", Combining<SigmoidGrad>()},
      {"SqrtGrad", Combining<SqrtGrad>()},
      {"SquaredDifference", Combining<SquaredDifference>()},
      {"Sub", Combining<Sub>()},
      {"TanhGrad", Combining<TanhGrad>()},
  };
  const auto found = routines->find(op);
  return found == routines->end() ? nullptr : found->second[static_cast<size_t>(scalar)];
}

void Select(const Tile& tile) {
  float* to = tile.to;
  const float *is_first = tile.from[0], *one = tile.from[1], *other = tile.from[2];
  const Index count = tile.count;
  GRADWIRE_EACH(at, count) {
    const float first = one[at], second = other[at];
    to[at] = is_first[at] != 0 ? first : second;
  }
}

void SelectAll(const Tile& tile) {
  const float* chosen = tile.from[*tile.from[0] != 0 ? 1 : 2];
  if (chosen != tile.to) std::memcpy(tile.to, chosen, Bytes(tile.count));
}

void FromBool(const Tile& tile) {
  const auto* from = reinterpret_cast<const uint8_t*>(tile.from[0]);
  std::transform(from, from + tile.count, tile.to, [](uint8_t x) { return x ? 1.0f : 0.0f; });
}

void ToBool(const Tile& tile) {
  auto* to = reinterpret_cast<uint8_t*>(tile.to);
  std::transform(tile.from[0], tile.from[0] + tile.count, to, [](float x) { return x != 0; });
}

void RepeatRows(const Tile& tile) {
  const Index rows = tile.count, repeat = tile.sides[0], inner = tile.sides[1];
  const float* from = tile.from[0];
  float* to = tile.to;
  if (inner == 1) {
    return WithWidth(repeat, [=](auto width) {
#pragma GCC ivdep
      for (Index row = 0; row < rows; ++row) std::fill_n(to + row * width, Index{width}, from[row]);
    });
  }
  for (Index row = 0; row < rows; ++row) {
    CopyRows(from + row * inner, 0, to + row * repeat * inner, inner, repeat, inner);
  }
}

void SpreadRows(const Tile& tile) {
  const Index repeat = tile.sides[0], inner = tile.sides[1];
  for (Index done = 0, run = 0; done < tile.count; done += run) {
    const Index row = tile.first + done;
    const float* from = tile.from[0] + row / repeat * inner;
    run = std::min(tile.count - done, repeat - row % repeat);
    if (inner == 1) {
      std::fill_n(tile.to + done, run, *from);
    } else {
      CopyRows(from, 0, tile.to + done * inner, inner, run, inner);
    }
  }
}

void SpreadElements(const Tile& tile) {
  const Index repeat = tile.sides[0], inner = tile.sides[1];
  for (Index done = 0, run = 0; done < tile.count; done += run) {
    const Index row = (tile.first + done) / inner, column = (tile.first + done) % inner;
    run = std::min(tile.count - done, inner - column);
    CopyRow(tile.from[0] + row / repeat * inner + column, tile.to + done, run);
  }
}

void Sum(const Tile& tile) { ReduceTile<Adding>(tile); }
void Max(const Tile& tile) { ReduceTile<Largest>(tile); }
void Min(const Tile& tile) { ReduceTile<Smallest>(tile); }

void Cut(const Tile& tile) {
  const Index whole = tile.sides[0], start = tile.sides[1], width = tile.sides[2];
  CopyRows(tile.from[0] + start, whole, tile.to, width, tile.count, width);
}

void Join(const Tile& tile) {
  const Index left = tile.sides[0], right = tile.sides[1];
  CopyRows(tile.from[0], left, tile.to, left + right, tile.count, left);
  CopyRows(tile.from[1], right, tile.to + left, left + right, tile.count, right);
}

void Swap(const Tile& tile) {
  const Index a = tile.sides[0], b = tile.sides[1], inner = tile.sides[2];
  for (Index done = 0; done < tile.count; ++done) {
    const Index row = tile.first + done;
    const float* from = tile.from[0] + (row / b * a * b + row % b) * inner;
    CopyRows(from, b * inner, tile.to + done * a * inner, inner, a, inner);
  }
}

void SwapColumns(const Tile& tile) {
  const Index a = tile.sides[0], b = tile.sides[1];
  for (Index done = 0; done < tile.count; ++done) {
    const Index first = (tile.first + done) * kSwappedColumns;
    const float* from = tile.from[0] + first / b * a * b + first % b;
    float* to = tile.to + done * kSwappedColumns * a;
    for (Index row = 0; row < a; ++row, from += b) {
      for (Index column = 0; column < kSwappedColumns; ++column)
        to[column * a + row] = from[column];
    }
  }
}

}  // namespace fusion
}  // namespace gradwire
