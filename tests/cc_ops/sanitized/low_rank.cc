// Whole PowerSGD steps, and its last two passes on factors that no rank could have sent.
#include "kernels/low_rank.h"

#include <algorithm>
#include <cmath>

#include "support.h"

namespace gradwire {
namespace {

struct Case {
  Factoring shape;
  Input input;
  Values gradient;
  // Empty if not kept.
  Values residual, momentum;
  // If not empty, they stand in for the sums.
  Values foreign_p, foreign_q;
};

bool AllFinite(const Values& values) {
  return std::all_of(values.begin(), values.end(), [](float x) { return std::isfinite(x); });
}

// Returns what it wrote, or nothing after an overflow. `last_q` gets the step's Q.
Bytes Step(const LowRankKernels& kernels, const Case& c, const Workers& workers, Values* last_q) {
  const Factoring& shape = c.shape;
  Values residual(c.residual.size()), momentum(c.momentum.size()), result(shape.size(), NAN);
  Values p(shape.p_size(), NAN), q(shape.q_size(), NAN);
  Source source{c.gradient.data(), shape.size(), 1, {}, {}, 0};
  Expansion expansion{p.data(), q.data(), 3, nullptr, {}, result.data(), 2};
  if (!residual.empty()) {
    source.residual = {c.residual.data(), residual.data(), 1};
    expansion.residual = residual.data();
  }
  if (!momentum.empty()) expansion.momentum = {c.momentum.data(), momentum.data(), 0.9f};

  WarmStart(last_q->data(), shape.rank, shape.rows, 7, q.data());
  kernels.Project(shape, source, q.data(), workers, p.data());
  std::copy(c.foreign_p.begin(), c.foreign_p.end(), p.begin());
  const float* const m = residual.empty() ? c.gradient.data() : residual.data();
  kernels.Refine(shape, m, p.data(), workers, q.data());
  std::copy(c.foreign_q.begin(), c.foreign_q.end(), q.begin());
  Bytes record;
  if (!kernels.Expand(shape, expansion, workers)) {
    Require(c.input != Input::kPlain || !c.foreign_p.empty(), "moderate values can be sent");
    return record;
  }
  if (!c.foreign_p.empty()) {
    Require(AllFinite(result), "a result that is called finite is so");
  } else {
    Require(IsFinite(c.input) || shape.size() == 0, "an Inf or NaN is noticed");
    Require(AllFinite(result) && AllFinite(residual) && AllFinite(momentum) && AllFinite(q),
            "a step that is called finite leaves finite state");
    *last_q = q;
    Record(residual, &record);
  }
  for (const Values* values : {&result, &momentum}) Record(*values, &record);
  return record;
}

void Check(size_t rows, size_t channels, size_t rank, Input input,
           const std::vector<InstructionSet>& sets, Random* random) {
  Describe("powersgd, " + std::to_string(rows) + " x " + std::to_string(channels) + ", rank " +
           std::to_string(rank) + ", input " + std::to_string(static_cast<int>(input)));
  const Factoring shape = Factoring::Of(rows * channels, channels, rank);
  Case c{shape, input, Generate(input, shape.size(), random), {}, {}, {}, {}};
  const Input earlier = IsFinite(input) ? input : Input::kZero;
  if (shape.rank > 0 && random->Below(3)) c.residual = Generate(earlier, shape.size(), random);
  if (random->Below(2)) c.momentum = Generate(earlier, shape.size(), random);
  Case damaged = c;
  const auto any_input = [&] { return static_cast<Input>(random->Below(kInputKinds)); };
  damaged.foreign_p = Generate(any_input(), shape.p_size(), random);
  damaged.foreign_q = Generate(any_input(), shape.q_size(), random);

  std::vector<Bytes> expected;
  for (size_t i = 0; i < sets.size(); ++i) {
    const auto kernels = sets[i].make_low_rank();
    Values q(shape.q_size());
    std::vector<Bytes> records;
    for (const Case* step : {&c, &c, &damaged}) {
      records.push_back(Step(*kernels, *step, Threads(3 - i), &q));
    }
    if (i == 0) expected = records;
    Require(records == expected, "all instruction sets and thread counts give the same bits");
  }
}

}  // namespace

size_t CheckLowRank(const std::vector<InstructionSet>& sets) {
  using Shape = std::pair<size_t, size_t>;
  Random random;
  size_t cases = 0;
  for (const Shape& shape : {Shape{0, 3},
                             {3, 0},
                             {1, 1},
                             {1, 33},
                             {33, 1},
                             {3, 3},
                             {31, 32},
                             {33, 31},
                             {32, 33},
                             {5, 2047},
                             {5, 2049},
                             {2049, 5}}) {
    for (const size_t rank : {1u, 2u, 9u}) {
      for (size_t kind = 0; kind < kInputKinds; ++kind, ++cases) {
        Check(shape.first, shape.second, rank, static_cast<Input>(kind), sets, &random);
      }
    }
  }
  for (const Shape& shape : {Shape{1, kLargeSize}, {1001, 401}, {6, kStripe + 1}, {kStripe, 7}}) {
    for (const Input input : {Input::kPlain, Input::kNan}) {
      Check(shape.first, shape.second, 2, input, sets, &random);
      ++cases;
    }
  }
  return cases;
}

}  // namespace gradwire
