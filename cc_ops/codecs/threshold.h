// The elements whose magnitude exceeds a threshold. There may be none.
#pragma once

#include "codecs/sparse.h"

namespace gradwire {
namespace GRADWIRE_ISA {

class ThresholdCodec : public SparseCodec {
 public:
  explicit ThresholdCodec(const CodecParams& params)
      : cutoff_(KeyOf(static_cast<float>(Param(params, "threshold", 0, 1e38)))) {}

  size_t ExpectedCount(size_t) const override { return 0; }

  bool Select(const Source& source, const Workers& workers, Selection* selection) const override {
    return SelectWhere(source, workers, Above{cutoff_}, selection);
  }

  bool Encode(const Source& source, const Workers& workers, Writer* payload) const override {
    return WriteWhere(source, workers, Above{cutoff_}, payload);
  }

 private:
  struct Above {
    GRADWIRE_INLINE LaneSet operator()(Floats values, size_t, Floats*) const {
      return LaneSet::Greater(KeyOf(values), Ints{} + cutoff);
    }
    Key cutoff;
  };

  Key cutoff_;
};

}  // namespace GRADWIRE_ISA
}  // namespace gradwire
