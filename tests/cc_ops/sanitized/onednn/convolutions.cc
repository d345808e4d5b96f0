// Checks convolutions of random shapes against plain loops, without TensorFlow. The sanitizers do
// not see into the code that oneDNN generates, so each buffer lies against a forbidden page.
#include <sanitizer/common_interface_defs.h>
#include <sys/mman.h>

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <functional>
#include <random>
#include <stdexcept>
#include <thread>
#include <vector>

#include "onednn/convolution.h"

namespace gradwire {
namespace {

std::mt19937 generator;
char current_case[256];

void PrintCase() { std::fprintf(stderr, "The case was: %s\n", current_case); }

int64_t Between(int64_t least, int64_t most) {
  return least + static_cast<int64_t>(generator()) % (most - least + 1);
}

int64_t OneOf(std::initializer_list<int64_t> values) {
  return values.begin()[generator() % values.size()];
}

class Fenced {
 public:
  Fenced(size_t bytes, bool at_end) : length_((bytes + kPage - 1) / kPage * kPage + 2 * kFence) {
    start_ = static_cast<char*>(mmap(nullptr, length_, 0, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
    mprotect(start_ + kFence, length_ - 2 * kFence, PROT_READ | PROT_WRITE);
    // As floats these are NaNs, which spoil any result that depends on them.
    std::fill(start_ + kFence, start_ + length_ - kFence, '\xff');
    data = at_end ? start_ + length_ - kFence - bytes : start_ + kFence;
  }
  Fenced(const Fenced&) = delete;
  ~Fenced() { munmap(start_, length_); }

  float* floats() const { return reinterpret_cast<float*>(data); }

  char* data;

 private:
  static constexpr size_t kPage = 4096, kFence = 64 * kPage;
  size_t length_;
  char* start_;
};

class Pool : public ThreadPool {
 public:
  explicit Pool(int threads) : threads_(threads) {}

  int get_num_threads() const override { return threads_; }
  bool get_in_parallel() const override { return is_inside_; }
  uint64_t get_flags() const override { return 0; }
  void wait() override {}

  void parallel_for(int count, const std::function<void(int, int)>& task) override {
    std::vector<std::thread> threads;
    for (int part = 0; part < count; ++part) {
      if (count == 1 || is_inside_) {
        task(part, count);
      } else {
        threads.emplace_back([&, part] { is_inside_ = true, task(part, count); });
      }
    }
    for (std::thread& thread : threads) thread.join();
  }

 private:
  static thread_local bool is_inside_;
  int threads_;
};

thread_local bool Pool::is_inside_ = false;

Axis RandomAxis(bool suits_winograd) {
  Axis axis{Between(1, 20), 3, 0, 1, 1, 0, 0};
  if (!suits_winograd) {
    axis.filter = OneOf({1, 1, 1, 2, 3, 3, 4, 5, 7, 16});
    axis.stride = OneOf({1, 1, 1, 2, 2, 3, 5});
    axis.dilation = OneOf({1, 1, 1, 1, 2, 3});
  }
  const int64_t span = (axis.filter - 1) * axis.dilation + 1;
  const int64_t most = OneOf({0, span / 2, span / 2, span + 1});
  axis.before = Between(0, most), axis.after = Between(0, most);
  axis.input = std::max(axis.input, span - axis.before - axis.after);
  axis.output = (axis.input + axis.before + axis.after - span) / axis.stride + 1;
  return axis;
}

// Calls visit(input, filter, output) with the offsets of the first channels of each product.
template <typename Visit>
void ForEachTap(const Geometry& g, Visit visit) {
  const Axis &r = g.rows, &c = g.columns;
  for (int64_t pixel = 0; pixel < g.batch * r.output * c.output; ++pixel) {
    for (int64_t tap = 0; tap < r.filter * c.filter; ++tap) {
      const int64_t image = pixel / c.output / r.output;
      const int64_t y = pixel / c.output % r.output * r.stride + tap / c.filter * r.dilation;
      const int64_t x = pixel % c.output * c.stride + tap % c.filter * c.dilation;
      if (y < r.before || y >= r.before + r.input) continue;
      if (x < c.before || x >= c.before + c.input) continue;
      visit(((image * r.input + y - r.before) * c.input + x - c.before) * g.input_channels,
            tap * g.input_channels * g.output_channels, pixel * g.output_channels);
    }
  }
}

__attribute__((no_sanitize("address", "undefined"))) void AddProducts(Unknown unknown,
                                                                      const Geometry& g, float* x,
                                                                      float* w, float* y) {
  for (int64_t i = 0; i < g.input_channels; ++i, w += g.output_channels) {
    for (int64_t o = 0; o < g.output_channels; ++o) {
      if (unknown == Unknown::kOutput) y[o] += x[i] * w[o];
      if (unknown == Unknown::kInput) x[i] += y[o] * w[o];
      if (unknown == Unknown::kFilter) w[o] += x[i] * y[o];
    }
  }
}

float Activate(Activation activation, float value) {
  if (activation == Activation::kRelu6 && value > 6) return 6;
  return activation != Activation::kNone && value < 0 ? 0 : value;
}

// Sums of small whole numbers are exact in any order, and in bfloat16's products too.
bool IsRight(const ConvolutionKind& kind, const Geometry& g, int threads) {
  const int64_t sizes[] = {g.batch * g.rows.output * g.columns.output * g.output_channels,
                           g.batch * g.rows.input * g.columns.input * g.input_channels,
                           g.rows.filter * g.columns.filter * g.input_channels * g.output_channels,
                           g.output_channels};
  const auto unknown = static_cast<size_t>(kind.unknown);
  const bool at_end = Between(0, 3) > 0;
  std::vector<std::vector<float>> plain;
  std::vector<std::unique_ptr<Fenced>> fenced;
  for (size_t tensor = 0; tensor < 4; ++tensor) {
    plain.emplace_back(sizes[tensor]);
    fenced.push_back(std::make_unique<Fenced>(plain.back().size() * sizeof(float), at_end));
    if (tensor == unknown) continue;
    for (float& value : plain.back()) value = static_cast<float>(Between(-2, 2));
    std::copy(plain.back().begin(), plain.back().end(), fenced.back()->floats());
  }
  ForEachTap(g, [&](int64_t input, int64_t filter, int64_t output) {
    AddProducts(kind.unknown, g, plain[1].data() + input, plain[2].data() + filter,
                plain[0].data() + output);
  });
  for (size_t i = 0; kind.has_bias && i < plain[0].size(); ++i) {
    plain[0][i] = Activate(kind.activation, plain[0][i] + plain[3][i % plain[3].size()]);
  }

  // Its maker has ended, as one of TensorFlow's threads may, and two others run it at once.
  std::unique_ptr<Convolution> convolution;
  std::thread([&] { convolution = std::make_unique<Convolution>(kind, g, threads); }).join();
  const std::vector<float>& expected = plain[unknown];
  const auto run = [&](bool* is_right) {
    const Fenced workspace(convolution->workspace_bytes(), at_end);
    const Fenced result(expected.size() * sizeof(float), at_end);
    const auto data = [&](size_t at) { return (at == unknown ? result : *fenced[at]).floats(); };
    Pool pool(threads);
    convolution->Run({data(1), data(2), data(0), kind.has_bias ? data(3) : nullptr}, workspace.data,
                     pool);
    const float within = kind.allows_winograd ? 0.01f : 0;
    *is_right = std::equal(expected.begin(), expected.end(), result.floats(),
                           [=](float one, float other) { return std::abs(one - other) <= within; });
  };
  bool is_right[2];
  std::thread other(run, is_right);
  run(is_right + 1);
  other.join();
  return is_right[0] && is_right[1];
}

bool CheckCase(unsigned seed) {
  generator.seed(seed);
  const bool allows_winograd = Between(0, 2) == 0, suits_winograd = allows_winograd && seed % 4;
  const auto channels = [] { return OneOf({Between(1, 8), Between(1, 70), 8 * Between(1, 12)}); };
  const Geometry g{Between(1, 4), suits_winograd ? 8 * Between(1, 9) : channels(), channels(),
                   RandomAxis(suits_winograd), RandomAxis(suits_winograd)};
  const auto unknown = static_cast<Unknown>(seed % 3);
  const bool has_bias = unknown == Unknown::kOutput && Between(0, 1);
  const auto activation = static_cast<Activation>(has_bias ? Between(0, 2) : 0);
  const ConvolutionKind kind{unknown, Between(0, 5) == 0, allows_winograd, has_bias, activation};
  const auto threads = static_cast<int>(OneOf({1, 1, 2, 3, 8}));
  const Axis &r = g.rows, &c = g.columns;
  std::snprintf(current_case, sizeof current_case,
                "seed %u, unknown %u, bf16 %d, %d threads: %ldx%ldx%ldx%ld by %ldx%ldx%ld, strides "
                "%ld %ld, dilations %ld %ld, padding %ld %ld %ld %ld",
                seed, seed % 3, kind.is_bfloat16, threads, g.batch, r.input, c.input,
                g.input_channels, r.filter, c.filter, g.output_channels, r.stride, c.stride,
                r.dilation, c.dilation, r.before, r.after, c.before, c.after);
  return IsRight(kind, g, threads);
}

}  // namespace
}  // namespace gradwire

// Takes the first seed and the number of cases.
int main(int, char** arguments) {
  __sanitizer_set_death_callback(gradwire::PrintCase);
  const int first = std::atoi(arguments[1]), count = std::atoi(arguments[2]);
  for (int seed = first; seed < first + count; ++seed) {
    try {
      if (!gradwire::CheckCase(static_cast<unsigned>(seed))) throw std::runtime_error("Wrong sums");
    } catch (const std::exception& error) {
      std::fprintf(stderr, "%s\n", error.what());
      gradwire::PrintCase();
      return 1;
    }
  }
  std::printf("convolutions: %d cases\n", count);
}
