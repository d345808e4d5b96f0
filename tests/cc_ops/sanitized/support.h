// What the checks share: seeded inputs, threads, and a way to fail.
#pragma once

#include <string>
#include <vector>

#include "kernels/dispatch.h"
#include "kernels/mixing.h"

namespace gradwire {

// Always made at their final size, so that the sanitizer sees the first byte beyond the end.
using Values = std::vector<float>;
using Bytes = std::vector<uint8_t>;

class Random {
 public:
  uint64_t Next() { return Mix(count_++); }
  size_t Below(size_t limit) { return Next() % limit; }

 private:
  uint64_t count_ = 0;
};

enum class Input { kPlain, kSparse, kZero, kEqual, kTiny, kHuge, kAnyScale, kInfinite, kNan };
constexpr size_t kInputKinds = 9;

inline bool IsFinite(Input input) { return input != Input::kInfinite && input != Input::kNan; }

Values Generate(Input input, size_t size, Random* random);

// Appends the values' bytes, so that runs can be compared to the bit.
void Record(const Values& values, Bytes* record);

class Threads : public Workers {
 public:
  explicit Threads(size_t count) : count_(count) {}

 protected:
  size_t threads() const override { return count_; }
  void Run(size_t count, const std::function<void(size_t)>& task) const override;

 private:
  size_t count_;
};

// Several parts of several stripes, and a ragged end.
constexpr size_t kLargeSize = 6 * kStripe + 33;

// Names the case at hand, for a failure or a sanitizer's report.
void Describe(const std::string& description);
void Require(bool holds, const char* claim);

// Each returns how many cases it ran.
size_t CheckCodec(const std::string& name, const std::vector<InstructionSet>& sets);
size_t CheckLowRank(const std::vector<InstructionSet>& sets);
size_t CheckRows(const InstructionSet& set);
size_t CheckResampling();

}  // namespace gradwire
