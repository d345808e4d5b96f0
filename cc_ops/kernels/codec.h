// The interface between a compression algorithm and the bucket that carries its bytes.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <sstream>
#include <stdexcept>
#include <string>
#include <vector>

#include "kernels/bytes.h"
#include "kernels/workers.h"

namespace gradwire {

// Indices are 32-bit and signed in the vector units.
constexpr size_t kMaxElements = (size_t{1} << 31) - 1;

// A vector that outlives the step. Both pointers are null if it is not kept.
struct Carried {
  const float* now = nullptr;
  float* next = nullptr;
  float decay = 1;
};

// One tensor to compress: p = residual.decay * residual + gamma * gradient.
// The codec leaves p - C(p) as the next residual.
struct Source {
  const float* gradient = nullptr;
  size_t size = 0;
  float gamma = 1;
  Carried residual;
  // Its meaning is the codec's. Only those that name it use it.
  Carried momentum;
  // Selects the random numbers of this tensor and step.
  uint64_t stream = 0;
};

// Some elements of a tensor. Those that share an index add up, and all others are 0.
struct Entries {
  bool are_given = false;
  std::vector<uint32_t> indices;
  std::vector<float> values;
};

// Where a decoded tensor goes: values = (sum over ranks, in rank order) / divisor * factor.
struct Target {
  float* values;
  size_t size;
  float divisor;
  float factor;
  // As in Source. Only of use where all ranks have the same.
  uint64_t stream;
  // If there are any, a sparse codec may give its result here, and leave `values` untouched.
  Entries* entries = nullptr;
};

// A codec never sees an empty tensor.
class Codec {
 public:
  virtual ~Codec() = default;

  // The most bytes that Encode writes for `size` elements.
  virtual size_t MaxBytes(size_t size) const = 0;

  // What to plan with, where that is less.
  virtual size_t ExpectedBytes(size_t size) const { return MaxBytes(size); }

  // Returns false if p holds an Inf or NaN, or a value too large to send. What it has written is
  // then meaningless.
  virtual bool Encode(const Source& source, const Workers& workers, Writer* payload) const = 0;

  // Takes one tensor from each rank's payload. Returns whether the result is finite.
  // Throws DamagedPayload; never reads or writes out of bounds.
  virtual bool Decode(std::vector<Reader>* payloads, const Workers& workers,
                      const Target& target) const = 0;
};

using CodecParams = std::vector<double>;

// The one parameter, if it is from `least` to `most`. A schedule may set it only at run time.
inline double Param(const CodecParams& params, const char* name, double least, double most) {
  if (params.empty()) throw std::invalid_argument(std::string(name) + " is missing");
  if (params[0] >= least && params[0] <= most) return params[0];
  std::ostringstream message;
  message << name << " is " << params[0] << "; it must be from " << least << " to " << most;
  throw std::invalid_argument(message.str());
}

class Ratio {
 public:
  explicit Ratio(const CodecParams& params) : value_(Param(params, "compress_ratio", 1e-300, 1)) {}

  double Times(size_t size) const { return value_ * static_cast<double>(size); }

  // How many of `size` elements to keep.
  size_t Of(size_t size) const { return std::max<size_t>(1, static_cast<size_t>(Times(size))); }

 private:
  double value_;
};

// Throws std::invalid_argument for an unknown name or a parameter out of range.
using CodecFactory = std::unique_ptr<Codec>(const std::string& name, const CodecParams& params);

}  // namespace gradwire
