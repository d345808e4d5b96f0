// The loops of which a fused op is made. Each works on one tile, and needs AVX2.
#pragma once

#include <array>
#include <cstdint>
#include <string>

namespace gradwire {
namespace fusion {

using Index = long long;  // As TensorFlow's int64.
using Sides = std::array<Index, 3>;

// Rows `first` to `first + count` of an instruction's `total`. What a row is, the routine says. The
// pointers are at the first of them, except for an operand that the routine takes whole.
struct Tile {
  float* to;
  std::array<const float*, 3> from;
  Index first, count, total;
  Sides sides;
};

// No result depends on where a tile ends. So it does not matter what else is fused with an op.
using Routine = void(const Tile&);

// In these, a row is one element, and `to` may be an operand. True is 1, and false is 0.

// Each is the routine of TensorFlow's op of that name, or null.
Routine* Unary(const std::string& op);
enum class Scalar { kNeither, kLeft, kRight };
Routine* Binary(const std::string& op, Scalar scalar = Scalar::kNeither);

// The second has one condition for all elements.
Routine Select, SelectAll;
// These two have bytes on one side.
Routine FromBool, ToBool;

// The others say what a row is, in terms of `sides`.

// Each row of [inner] becomes [repeat, inner]. Sides: repeat, inner.
Routine RepeatRows;
// Writes rows of [inner], each of the whole operand's `repeat` times. Sides: repeat, inner.
Routine SpreadRows;
// Likewise, for long rows: here a row is one element.
Routine SpreadElements;
// Each row of [count, inner] becomes [inner]. Sides: count, inner.
Routine Sum, Max, Min;
// Takes columns from each row. Sides: the row's width, the first column, the number of columns.
Routine Cut;
// Sets two operands' rows side by side. Sides: their widths.
Routine Join;
// Makes [outer, b, a, inner] of the whole [outer, a, b, inner], in rows of [a, inner]. Sides: a, b,
// inner.
Routine Swap;
// Likewise where inner is 1, in rows of [kSwappedColumns, a], so that it reads whole runs.
Routine SwapColumns;
constexpr Index kSwappedColumns = 8;

}  // namespace fusion
}  // namespace gradwire
