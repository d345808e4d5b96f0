// Arithmetic on arrays with shapes, which appends instructions to a program and computes nothing.
#pragma once

#include "fusion/program.h"

namespace gradwire {
namespace fusion {

using Dims = tf::gtl::InlinedVector<Index, 6>;

// Shapes or indices that an op does not take. The stock kernels then say what is wrong.
struct Misfit {};

inline void Expect(bool holds) {
  if (!holds) throw Misfit();
}

Index Product(const Dims& dims, size_t begin = 0, size_t end = SIZE_MAX);
tf::TensorShape ShapeOf(const Dims& dims);

struct Array {
  Dims dims;
  Value value;
  // A broadcast is put off: each run of `inner` elements of the value stands `repeat` times.
  Index repeat = 1, inner = 1;
};

class Arrays {
 public:
  explicit Arrays(Program& program) : program_(program) {}

  Array Constant(float value);
  Array Reshape(Array x, const Dims& dims);
  Array Broadcast(Array x, const Dims& dims);

  // By the names of TensorFlow's ops. The second broadcasts its operands.
  Array Apply(const std::string& op, const Array& x);
  Array Apply(const std::string& op, const Array& x, const Array& y);
  Array Select(const Array& condition, const Array& x, const Array& y);

  // Reduces to `kept`, which has a 1 for each axis that goes. `start` is the result for no terms.
  Array Reduce(Routine* routine, float start, const Array& x, const Dims& kept);

  Array Cut(const Array& x, size_t axis, Index start, Index length);
  Array Join(const Array& x, const Array& y, size_t axis);
  // The axes from `begin` to `middle` change places with those from there to `end`.
  Array Swap(const Array& x, size_t begin, size_t middle, size_t end);

  // Within a program, bools are floats.
  Value FromBool(Value bytes);
  Value ToBool(const Array& x);

  // With all of its elements. Each call spreads them anew, so that the copy stays in its loop.
  Value Dense(const Array& x);

 private:
  Value Append(const Instruction& instruction);
  Value Elementwise(Routine* routine, std::initializer_list<Value> operands);
  Value ReduceRuns(Routine* routine, Value value, Index count, Index inner);

  Program& program_;
};

}  // namespace fusion
}  // namespace gradwire
