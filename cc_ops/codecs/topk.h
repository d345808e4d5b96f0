// Top-k: the k = max(1, floor(ratio * size)) elements of largest magnitude, less any zeros.
#pragma once

#include <stdexcept>
#include <string>

#include "codecs/sparse.h"

namespace gradwire {
namespace GRADWIRE_ISA {

class TopKCodec : public SparseCodec {
 public:
  explicit TopKCodec(const CodecParams& params) : ratio_(params.at(0)) {
    if (!(ratio_ > 0 && ratio_ <= 1)) {
      throw std::invalid_argument("the ratio is " + std::to_string(ratio_) + ", not in (0, 1]");
    }
  }

 protected:
  size_t MaxCount(size_t size) const override {
    return std::max<size_t>(1, static_cast<size_t>(ratio_ * static_cast<double>(size)));
  }

  Selection Select(const Source& source, const Workers& workers) const override {
    return SelectLargest(source, MaxCount(source.size), workers);
  }

 private:
  double ratio_;
};

}  // namespace GRADWIRE_ISA
}  // namespace gradwire
