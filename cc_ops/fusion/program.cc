#include "fusion/program.h"

#include <algorithm>
#include <map>
#include <numeric>

#include "fusion/groups.h"

namespace gradwire {
namespace fusion {
namespace {

constexpr Index kTileElements = 2048;
constexpr Index kCacheLine = 64;

tf::Tensor Reshaped(const tf::Tensor& tensor, const tf::TensorShape& shape) {
  tf::Tensor reshaped;
  if (!reshaped.CopyFrom(tensor, shape)) throw std::logic_error("A fused result has another size");
  return reshaped;
}

}  // namespace

class Program::Scheduler {
 public:
  explicit Scheduler(Program& program)
      : program_(program), values_(program.values_), facts_(values_.size()) {}

  void Run() {
    FindUsers();
    Gather();
    Delay();
    std::map<std::pair<int, size_t>, std::vector<Value>> loops;
    for (Value value : computed_) {
      const size_t loop = facts_[value].loop;
      loops[{facts_[loop].level, loop}].push_back(value);
    }
    for (const auto& loop : loops) NoteLastUses(loop.second);
    for (auto& input : program_.inputs_) facts_[input.first].input = input.second;
    for (auto& input : program_.inputs_) input.first = SlotOf(input.first);
    for (auto& constant : program_.constants_) constant.first = SlotOf(constant.first);
    for (Alias& alias : program_.aliases_)
      alias.value = SlotOf(alias.value), alias.whole = SlotOf(alias.whole);
    for (const auto& loop : loops) program_.loops_.push_back(Compile(loop.second));
    for (Output& output : program_.outputs_) output.value = SlotOf(output.value);
  }

 private:
  // How finely some instructions can be cut together.
  struct Extent {
    Extent With(const Extent& other) const {
      return {std::__gcd(rows, other.rows), std::max(largest, other.largest)};
    }
    Index width() const { return largest / rows; }

    Index rows = 0, largest = 0;
  };

  struct Facts {
    tf::gtl::InlinedVector<Value, 2> users;
    bool is_output = false, is_taken_whole = false;
    int level = 0, input = -1;
    // The value that stands for its loop, and that loop's extent.
    size_t loop = SIZE_MAX;
    Extent extent;
    Value last_user = 0;
    size_t slot = Place::kRegisters;
    Index offset = 0;
  };

  void FindUsers() {
    for (const Output& output : program_.outputs_) facts_[output.value].is_output = true;
    for (Value value = values_.size(); value-- > 0;) {
      const bool is_needed = facts_[value].is_output || !facts_[value].users.empty();
      if (!is_needed || !values_[value].routine) continue;
      computed_.push_back(value);
      for (const auto& operand : values_[value].operands) {
        facts_[operand.value].users.push_back(value);
        facts_[operand.value].is_taken_whole |= operand.is_whole;
      }
    }
    std::reverse(computed_.begin(), computed_.end());
  }

  Extent ExtentOf(Value value) const {
    Extent extent{values_[value].rows, values_[value].size};
    for (const auto& operand : values_[value].operands) {
      if (!operand.is_whole) extent.largest = std::max(extent.largest, values_[operand.value].size);
    }
    return extent;
  }

  // An instruction joins the loops of its latest operands, or else begins one on the next level.
  // So a loop waits only for those on lower levels.
  void Gather() {
    Groups loops(values_.size());
    for (Value value : computed_) {
      Facts& own = facts_[value];
      for (const auto& operand : values_[value].operands) {
        if (!values_[operand.value].routine) continue;
        own.level = std::max(own.level, facts_[operand.value].level + operand.is_whole);
      }
      tf::gtl::InlinedVector<size_t, 3> latest;
      Extent together = own.extent = ExtentOf(value);
      for (const auto& operand : values_[value].operands) {
        if (!values_[operand.value].routine || facts_[operand.value].level < own.level) continue;
        latest.push_back(loops.Find(operand.value));
        together = together.With(facts_[latest.back()].extent);
      }
      if (!latest.empty() && together.width() > kWidestRow) {
        ++own.level;
        continue;
      }
      for (size_t loop : latest) loops.Unite(loop, value);
      facts_[loops.Find(value)].extent = together;
    }
    for (Value value : computed_) facts_[value].loop = loops.Find(value);
  }

  // What only one later loop needs is computed there, and so is never stored.
  void Delay() {
    for (auto at = computed_.rbegin(); at != computed_.rend(); ++at) {
      Facts& own = facts_[*at];
      const Extent extent = ExtentOf(*at);
      if (own.is_output || own.is_taken_whole || values_[*at].size < extent.largest) continue;
      const size_t loop = facts_[own.users[0]].loop;
      const Extent together = facts_[loop].extent.With(extent);
      if (together.width() > kWidestRow || !AllUsersIn(*at, loop)) continue;
      own.loop = loop, facts_[loop].extent = together;
    }
  }

  bool AllUsersIn(Value value, size_t loop) const {
    const auto& users = facts_[value].users;
    return std::all_of(users.begin(), users.end(), [&](Value v) { return facts_[v].loop == loop; });
  }

  void NoteLastUses(const std::vector<Value>& members) {
    for (Value value : members) {
      for (const auto& operand : values_[value].operands) facts_[operand.value].last_user = value;
    }
  }

  size_t SlotOf(Value value) {
    if (facts_[value].slot == Place::kRegisters) facts_[value].slot = program_.slots_++;
    return facts_[value].slot;
  }

  bool IsStored(Value value) const {
    const Facts& facts = facts_[value];
    return !values_[value].routine || facts.is_output || !AllUsersIn(value, facts.loop);
  }

  bool RunsOnce(Value value) const {
    return values_[value].kind == Instruction::Kind::kPeriodic && !IsStored(value);
  }

  Place PlaceOf(Value value, bool is_whole, Index rows) {
    if (!IsStored(value)) return {Place::kRegisters, facts_[value].offset, 0};
    const Index bytes = values_[value].size * tf::DataTypeSize(values_[value].type);
    return {SlotOf(value), 0, is_whole ? 0 : bytes / rows};
  }

  // What a loop's next result may be written over, since no later instruction reads it.
  struct Spares {
    std::vector<Index> registers;
    std::vector<Value> inputs;
  };

  void Release(Value user, Loop& loop, Spares& spares) {
    for (const auto& operand : values_[user].operands) {
      Facts& facts = facts_[operand.value];
      if (facts.last_user != user || facts.is_output) continue;
      facts.last_user = SIZE_MAX;  // It may be an operand twice.
      if (facts.input >= 0) {
        if (!facts.is_taken_whole) spares.inputs.push_back(operand.value);
      } else if (IsStored(operand.value)) {
        loop.finished_slots.push_back(SlotOf(operand.value));
      } else if (!RunsOnce(operand.value)) {
        spares.registers.push_back(facts.offset);
      }
    }
  }

  void Allocate(Value value, Index register_bytes, Loop& loop, Spares& spares) {
    const Instruction& own = values_[value];
    if (IsStored(value)) {
      const auto fits = std::find_if(spares.inputs.rbegin(), spares.inputs.rend(), [&](Value v) {
        return values_[v].size == own.size && values_[v].type == own.type;
      });
      const bool has_spare = fits != spares.inputs.rend();
      loop.results.push_back(
          {SlotOf(value), own.type, own.size, has_spare ? facts_[*fits].input : -1});
      if (has_spare) spares.inputs.erase(std::next(fits).base());
    } else if (spares.registers.empty() || RunsOnce(value)) {
      facts_[value].offset =
          std::exchange(loop.register_bytes, loop.register_bytes + register_bytes);
    } else {
      facts_[value].offset = spares.registers.back();
      spares.registers.pop_back();
    }
  }

  Loop Compile(const std::vector<Value>& members) {
    Extent extent;
    for (Value value : members) extent = extent.With(ExtentOf(value));
    Loop loop{};
    loop.rows = extent.rows;
    loop.tile_rows = std::min(loop.rows, std::max<Index>(1, kTileElements / extent.width()));
    // So that narrow values fill whole vectors too.
    if (loop.tile_rows < loop.rows && loop.tile_rows > 8) loop.tile_rows -= loop.tile_rows % 8;
    // With a line to spare, or they would all compete for the same sets of the cache.
    const Index lines = loop.tile_rows * extent.width() * Index{sizeof(float)} / kCacheLine + 2;
    Spares spares;
    for (Value value : members) {
      const Instruction& own = values_[value];
      if (own.kind == Instruction::Kind::kElementwise) Release(value, loop, spares);
      Allocate(value, lines * kCacheLine, loop, spares);
      Release(value, loop, spares);
      Step step{own.routine, PlaceOf(value, false, loop.rows), {}, own.rows / loop.rows, own.sides};
      for (size_t at = 0; at < own.operands.size(); ++at) {
        step.from[at] = PlaceOf(own.operands[at].value, own.operands[at].is_whole, loop.rows);
      }
      (RunsOnce(value) ? loop.once : loop.steps).push_back(step);
      loop.cycles += ExtentOf(value).largest / loop.rows * loop.tile_rows / 2;
    }
    return loop;
  }

  Program& program_;
  const std::vector<Instruction>& values_;
  std::vector<Facts> facts_;
  // The instructions that an output needs, in order.
  std::vector<Value> computed_;
};

Value Program::Append(const Instruction& instruction) {
  values_.push_back(instruction);
  return values_.size() - 1;
}

Value Program::Input(int index, const tf::Tensor& example) {
  inputs_.emplace_back(values_.size(), index);
  return Append({nullptr, {}, {}, example.NumElements(), 1, {}, example.dtype()});
}

Value Program::Constant(const tf::Tensor& tensor) {
  constants_.emplace_back(values_.size(), tensor);
  return Append({nullptr, {}, {}, tensor.NumElements(), 1, {}, tensor.dtype()});
}

Value Program::Part(Value whole, Index start, Index size) {
  aliases_.push_back({values_.size(), whole, start, size});
  return Append({nullptr, {}, {}, size, 1});
}

void Program::Finish(std::vector<Output> outputs) {
  outputs_ = std::move(outputs);
  Scheduler(*this).Run();
  std::vector<Instruction>().swap(values_);
}

void Program::RunTiles(const Loop& loop, char* const* slots, Index begin, Index end) {
  static thread_local std::vector<char> room;
  room.resize(std::max(room.size(), static_cast<size_t>(loop.register_bytes + kCacheLine)));
  char* registers = room.data() + -reinterpret_cast<uintptr_t>(room.data()) % kCacheLine;
  const auto run = [&](const std::vector<Step>& steps, Index row) {
    const auto at = [&](const Place& place) {
      char* start = place.slot == Place::kRegisters ? registers : slots[place.slot];
      return reinterpret_cast<float*>(start + place.offset + row * place.step);
    };
    const Index count = std::min(loop.tile_rows, loop.rows - row);
    for (const Step& step : steps) {
      step.routine({at(step.to),
                    {at(step.from[0]), at(step.from[1]), at(step.from[2])},
                    row * step.rows,
                    count * step.rows,
                    loop.rows * step.rows,
                    step.sides});
    }
  };
  run(loop.once, 0);
  for (Index tile = begin; tile < end; ++tile) run(loop.steps, tile * loop.tile_rows);
}

void Program::Run(tf::OpKernelContext* context) const {
  // An input is not copied into `held`, since only its last holder may write over it.
  std::vector<tf::Tensor> held(slots_);
  tf::gtl::InlinedVector<const tf::Tensor*, 64> tensors(slots_);
  tf::gtl::InlinedVector<char*, 64> slots(slots_);
  const auto bind = [&](size_t slot, const tf::Tensor& tensor) {
    tensors[slot] = &tensor;
    if (tf::DataTypeCanUseMemcpy(tensor.dtype())) slots[slot] = DataOf<char>(tensor);
  };
  for (const auto& input : inputs_) bind(input.first, context->input(input.second));
  for (const auto& constant : constants_) bind(constant.first, constant.second);
  for (const Alias& alias : aliases_) {
    const tf::Tensor& whole = *tensors[alias.whole];
    held[alias.value] =
        Reshaped(whole, {whole.NumElements()}).Slice(alias.start, alias.start + alias.size);
    bind(alias.value, held[alias.value]);
  }
  for (const Loop& loop : loops_) {
    for (const Result& result : loop.results) {
      const tf::TensorShape shape{result.size};
      const auto spare =
          result.spare < 0
              ? nullptr
              : context->forward_input(result.spare, tf::OpKernelContext::Params::kNoReservation,
                                       result.type, shape, tf::DEVICE_MEMORY, {});
      if (spare) {
        held[result.slot] = std::move(*spare);
      } else {
        Require(context->allocate_temp(result.type, shape, &held[result.slot]));
        PreferHugePages(held[result.slot]);
      }
      bind(result.slot, held[result.slot]);
    }
    const Index tiles = (loop.rows + loop.tile_rows - 1) / loop.tile_rows;
    Share(context, tiles, loop.cycles,
          [&loop, &slots](Index begin, Index end) { RunTiles(loop, slots.data(), begin, end); });
    for (size_t slot : loop.finished_slots) held[slot] = tf::Tensor();
  }
  int index = 0;
  for (const Output& output : outputs_)
    context->set_output(index++, Reshaped(*tensors[output.value], output.shape));
}

}  // namespace fusion
}  // namespace gradwire
