// Reads a codec's parameters, which may come from a schedule and so be known only at run time.
#pragma once

#include <algorithm>
#include <sstream>
#include <stdexcept>

#include "kernels/codec.h"

namespace gradwire {
namespace GRADWIRE_ISA {

// The one parameter, if it is from `least` to `most`.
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

}  // namespace GRADWIRE_ISA
}  // namespace gradwire
