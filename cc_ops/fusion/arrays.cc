#include "fusion/arrays.h"

#include <algorithm>

namespace gradwire {
namespace fusion {
namespace {

using Kind = Instruction::Kind;

Dims Padded(Dims dims, size_t rank) {
  Expect(dims.size() <= rank);
  dims.insert(dims.begin(), rank - dims.size(), 1);
  return dims;
}

Dims Covering(const Dims& one, const Dims& other) {
  const size_t rank = std::max(one.size(), other.size());
  Dims dims = Padded(one, rank);
  const Dims padded = Padded(other, rank);
  for (size_t axis = 0; axis < rank; ++axis) {
    if (dims[axis] == 1) dims[axis] = padded[axis];
  }
  return dims;
}

// Calls visit(begin, end) for each run of axes on which `small` has only ones, the last first.
template <typename Visit>
void ForRunsOfOnes(const Dims& small, const Visit& visit) {
  for (size_t end = small.size(), begin = end; end > 0; end = begin) {
    while (begin > 0 && small[begin - 1] == 1) --begin;
    if (begin < end) visit(begin, end);
    while (begin > 0 && small[begin - 1] != 1) --begin;
  }
}

}  // namespace

Index Product(const Dims& dims, size_t begin, size_t end) {
  Index product = 1;
  for (size_t axis = begin; axis < std::min(end, dims.size()); ++axis) {
    Expect(dims[axis] >= 0 && !__builtin_mul_overflow(product, dims[axis], &product));
  }
  return product;
}

tf::TensorShape ShapeOf(const Dims& dims) {
  tf::TensorShape shape;
  Expect(
      tf::TensorShapeUtils::MakeShape(dims.data(), static_cast<Index>(dims.size()), &shape).ok());
  return shape;
}

Value Arrays::Append(const Instruction& instruction) {
  if (instruction.size > 0) return program_.Append(instruction);
  return program_.Constant(tf::Tensor(instruction.type, {0}));
}

Array Arrays::Constant(float value) {
  tf::Tensor tensor(tf::DT_FLOAT, {});
  *DataOf<float>(tensor) = value;
  return {{}, program_.Constant(tensor)};
}

Array Arrays::Reshape(Array x, const Dims& dims) {
  Expect(Product(dims) == Product(x.dims));
  x.dims = dims;
  return x;
}

Array Arrays::Broadcast(Array x, const Dims& dims) {
  const Dims small = Padded(x.dims, dims.size());
  for (size_t axis = 0; axis < dims.size(); ++axis) {
    Expect(small[axis] == dims[axis] || small[axis] == 1);
  }
  x.dims = dims;
  if (Product(dims) == 0) return {dims, Append({})};
  if (program_.SizeOf(x.value) == 1) return {dims, x.value, Product(dims), 1};
  ForRunsOfOnes(small, [&](size_t begin, size_t end) {
    const Index repeat = Product(dims, begin, end);
    if (repeat > 1) x = {dims, Dense(x), repeat, Product(dims, end)};
  });
  return x;
}

Value Arrays::Dense(const Array& x) {
  if (x.repeat == 1) return x.value;
  const Index outer = program_.SizeOf(x.value) / x.inner, size = outer * x.repeat * x.inner;
  const Sides sides{x.repeat, x.inner};
  if (outer > 1 && x.repeat * x.inner <= kWidestRow) {
    return Append({RepeatRows, Kind::kOther, {{x.value, false}}, size, outer, sides});
  }
  if (x.inner > kWidestRow / 4) {
    return Append({SpreadElements, Kind::kOther, {{x.value, true}}, size, size, sides});
  }
  const Kind kind = outer == 1 ? Kind::kPeriodic : Kind::kOther;
  return Append({SpreadRows, kind, {{x.value, true}}, size, outer * x.repeat, sides});
}

Value Arrays::Elementwise(Routine* routine, std::initializer_list<Value> operands) {
  Instruction instruction{routine, Kind::kElementwise, {}, 0, 0};
  for (Value value : operands)
    instruction.size = std::max(instruction.size, program_.SizeOf(value));
  for (Value value : operands) {
    instruction.operands.push_back({value, program_.SizeOf(value) < instruction.size});
  }
  instruction.rows = instruction.size;
  return Append(instruction);
}

Array Arrays::Apply(const std::string& op, const Array& x) {
  // Only an input can change under its readers.
  if (op == "Snapshot" && (x.repeat > 1 || program_.IsComputed(x.value))) return x;
  return {x.dims, Elementwise(Unary(op), {Dense(x)})};
}

Array Arrays::Apply(const std::string& op, const Array& x, const Array& y) {
  const Dims dims = Covering(x.dims, y.dims);
  Array left = Broadcast(x, dims), right = Broadcast(y, dims);
  // Beside a scalar, or beside its like, a broadcast can be put off further.
  if (program_.SizeOf(right.value) == 1) {
    left.value = Elementwise(Binary(op, Scalar::kRight), {left.value, right.value});
    return left;
  }
  if (program_.SizeOf(left.value) == 1) {
    right.value = Elementwise(Binary(op, Scalar::kLeft), {left.value, right.value});
    return right;
  }
  if (left.repeat == right.repeat && left.inner == right.inner) {
    left.value = Elementwise(Binary(op), {left.value, right.value});
    return left;
  }
  return {dims, Elementwise(Binary(op), {Dense(left), Dense(right)})};
}

Array Arrays::Select(const Array& condition, const Array& x, const Array& y) {
  const Dims dims = Covering(condition.dims, Covering(x.dims, y.dims));
  const auto dense = [&](const Array& each) { return Dense(Broadcast(each, dims)); };
  if (program_.SizeOf(condition.value) == 1 && Product(dims) > 0) {
    return {dims, Elementwise(SelectAll, {condition.value, dense(x), dense(y)})};
  }
  return {dims, Elementwise(fusion::Select, {dense(condition), dense(x), dense(y)})};
}

// Many terms are reduced in blocks first, which fit a tile. Only the shape decides on those.
Value Arrays::ReduceRuns(Routine* routine, Value value, Index count, Index inner) {
  while (count > 1) {
    Index block = std::min(count, std::max<Index>(8, kWidestRow / 4 / inner));
    while (count % block != 0) --block;
    if (block == 1) block = count;
    const Index size = program_.SizeOf(value) / block;
    value = Append({routine, Kind::kOther, {{value, false}}, size, size / inner, {block, inner}});
    count /= block;
  }
  return value;
}

Array Arrays::Reduce(Routine* routine, float start, const Array& x, const Dims& kept) {
  if (Product(x.dims) == 0) return Broadcast(Constant(start), kept);
  if (Product(x.dims) == Product(kept)) return Reshape(x, kept);
  Value value = Dense(x);
  ForRunsOfOnes(kept, [&](size_t begin, size_t end) {
    value = ReduceRuns(routine, value, Product(x.dims, begin, end), Product(kept, end));
  });
  return {kept, value};
}

Array Arrays::Cut(const Array& x, size_t axis, Index start, Index length) {
  Expect(start >= 0 && length >= 0 && start <= x.dims[axis] && length <= x.dims[axis] - start);
  if (length == x.dims[axis]) return x;
  Dims dims = x.dims;
  dims[axis] = length;
  const Index inner = Product(dims, axis + 1), rows = Product(dims, 0, axis);
  // Only where the stock kernels share the memory too, which needs whole cache lines.
  const bool is_aligned = (dims.size() == 1 ? start | length : inner) % 16 == 0;
  if (axis == 0 && is_aligned && x.repeat == 1 && !program_.IsComputed(x.value)) {
    return {dims, program_.Part(x.value, start * inner, length * inner)};
  }
  const Sides sides{x.dims[axis] * inner, start * inner, length * inner};
  return {dims,
          Append({fusion::Cut, Kind::kOther, {{Dense(x), false}}, Product(dims), rows, sides})};
}

Array Arrays::Join(const Array& x, const Array& y, size_t axis) {
  Expect(x.dims.size() == y.dims.size());
  Dims dims = x.dims;
  dims[axis] = y.dims[axis];
  Expect(dims == y.dims);
  if (x.dims[axis] == 0) return Apply("Snapshot", y);
  if (y.dims[axis] == 0) return Apply("Snapshot", x);
  dims[axis] += x.dims[axis];
  return {dims, Append({fusion::Join,
                        Kind::kOther,
                        {{Dense(x), false}, {Dense(y), false}},
                        Product(dims),
                        Product(dims, 0, axis),
                        {Product(x.dims, axis), Product(y.dims, axis)}})};
}

Array Arrays::Swap(const Array& x, size_t begin, size_t middle, size_t end) {
  Dims dims = x.dims;
  std::rotate(dims.data() + begin, dims.data() + middle, dims.data() + end);
  const Index a = Product(x.dims, begin, middle), b = Product(x.dims, middle, end);
  if (a == 1 || b == 1) return Reshape(x, dims);
  const Sides sides{a, b, Product(dims, end)};
  const bool is_narrow = sides[2] == 1 && b % kSwappedColumns == 0;
  const Index rows = Product(dims, 0, begin) * b / (is_narrow ? kSwappedColumns : 1);
  Routine* routine = is_narrow ? SwapColumns : fusion::Swap;
  return {dims, Append({routine, Kind::kOther, {{Dense(x), true}}, Product(dims), rows, sides})};
}

Value Arrays::FromBool(Value bytes) {
  const Index size = program_.SizeOf(bytes);
  return Append({fusion::FromBool, Kind::kOther, {{bytes, false}}, size, size});
}

Value Arrays::ToBool(const Array& x) {
  const Index size = Product(x.dims);
  return Append({fusion::ToBool, Kind::kOther, {{Dense(x), false}}, size, size, {}, tf::DT_BOOL});
}

}  // namespace fusion
}  // namespace gradwire
