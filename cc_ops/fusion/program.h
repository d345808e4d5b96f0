// What a fused op runs for one set of shapes: instructions, gathered into loops over tiles.
//
// A loop cuts all of its values into the same number of rows, however wide those are, so a reshape
// costs nothing. A value that only its own loop uses never leaves a register of one tile.
#pragma once

#include <vector>

#include "fusion/routines.h"
#include "onednn/labelling.h"

namespace gradwire {
namespace fusion {

// A flat array. It is the number of the instruction, input or constant that gives it.
using Value = size_t;

// The elements in a row of a loop, above which its registers would not stay in the cache.
constexpr Index kWidestRow = 4096;

struct Instruction {
  struct Operand {
    Value value;
    // Otherwise a tile needs only the same share of it as of the result.
    bool is_whole;
  };

  enum class Kind {
    // The result may take an operand's place.
    kElementwise,
    // Each tile gets the same result.
    kPeriodic,
    kOther,
  };

  Routine* routine;
  Kind kind;
  tf::gtl::InlinedVector<Operand, 3> operands;
  Index size, rows;
  Sides sides = {};
  tf::DataType type = tf::DT_FLOAT;
};

class Program {
 public:
  struct Output {
    Value value;
    tf::TensorShape shape;
  };

  Value Input(int index, const tf::Tensor& example);
  Value Constant(const tf::Tensor& tensor);
  // Some elements of an input or a constant, in its own memory.
  Value Part(Value whole, Index start, Index size);
  Value Append(const Instruction& instruction);
  Index SizeOf(Value value) const { return values_[value].size; }
  bool IsComputed(Value value) const { return values_[value].routine != nullptr; }

  // Makes the loops, after which nothing can be appended.
  void Finish(std::vector<Output> outputs);

  // May be called from several threads at once.
  void Run(tf::OpKernelContext* context) const;

 private:
  // A tile is at `offset + row * step` bytes in a slot's tensor, or else in the thread's registers.
  struct Place {
    static constexpr size_t kRegisters = SIZE_MAX;
    size_t slot = kRegisters;
    Index offset = 0, step = 0;
  };

  struct Step {
    Routine* routine;
    Place to;
    std::array<Place, 3> from;
    // Of the instruction's own rows, in each of the loop's.
    Index rows;
    Sides sides;
  };

  // A tensor that a loop writes, if it can over the input `spare`.
  struct Result {
    size_t slot;
    tf::DataType type;
    Index size;
    int spare;
  };

  struct Alias {
    Value value, whole;
    Index start, size;
  };

  struct Loop {
    Index rows, tile_rows, register_bytes, cycles;
    std::vector<Step> once, steps;
    std::vector<Result> results;
    std::vector<size_t> finished_slots;
  };

  class Scheduler;

  static void RunTiles(const Loop& loop, char* const* slots, Index begin, Index end);

  // Until `Finish`. An input or a constant has no routine.
  std::vector<Instruction> values_;
  // In these four, a value's number gives way to its slot in `Finish`.
  std::vector<std::pair<Value, int>> inputs_;
  std::vector<std::pair<Value, tf::Tensor>> constants_;
  std::vector<Alias> aliases_;
  std::vector<Output> outputs_;
  std::vector<Loop> loops_;
  size_t slots_ = 0;
};

}  // namespace fusion
}  // namespace gradwire
