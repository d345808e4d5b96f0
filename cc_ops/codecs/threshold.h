// The elements whose magnitude exceeds a threshold. There may be none.
#pragma once

#include "codecs/params.h"
#include "codecs/sparse.h"

namespace gradwire {
namespace GRADWIRE_ISA {

class ThresholdCodec : public SparseCodec {
 public:
  explicit ThresholdCodec(const CodecParams& params)
      : cutoff_(KeyOf(static_cast<float>(Param(params, "threshold", 0, 1e38)))) {}

  size_t ExpectedBytes(size_t size) const override { return BytesWith(size, 0); }

  bool Encode(const Source& source, const Workers& workers, Writer* payload) const override {
    const Key cutoff = cutoff_;
    const auto take = [=](Floats values, size_t, Floats*) {
      return LaneSet::Greater(KeyOf(values), Ints{} + cutoff);
    };
    return WriteWhere(source, workers, take, payload);
  }

 private:
  Key cutoff_;
};

}  // namespace GRADWIRE_ISA
}  // namespace gradwire
