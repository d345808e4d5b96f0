// Compiled once for each instruction set, with GRADWIRE_ISA naming its namespace. Nothing here may
// run at load time, when the processor has not been asked what it supports.
#include <stdexcept>

#include "codecs/dense.h"
#include "codecs/topk.h"
#include "kernels/dispatch.h"

namespace gradwire {
namespace GRADWIRE_ISA {

std::unique_ptr<Codec> MakeCodec(const std::string& name, const CodecParams& params) {
  if (name == "none") return std::make_unique<CastCodec<Float32Format>>(params);
  if (name == "fp16") return std::make_unique<CastCodec<Float16Format>>(params);
  if (name == "topk") return std::make_unique<TopKCodec>(params);
  throw std::invalid_argument("there is no codec '" + name + "'");
}

}  // namespace GRADWIRE_ISA
}  // namespace gradwire
