// Compiled once for each instruction set, with GRADWIRE_ISA naming its namespace. Nothing here may
// run at load time, when the processor has not been asked what it supports.
#include <stdexcept>

#include "codecs/adapsparse.h"
#include "codecs/adaq.h"
#include "codecs/dense.h"
#include "codecs/inceptionn.h"
#include "codecs/powersgd.h"
#include "codecs/randomk.h"
#include "codecs/signs.h"
#include "codecs/sketch.h"
#include "codecs/stacked.h"
#include "codecs/stochastic.h"
#include "codecs/threshold.h"
#include "codecs/topk.h"
#include "codecs/u8bit.h"
#include "kernels/dispatch.h"

namespace gradwire {
namespace GRADWIRE_ISA {

using std::make_unique;

// Null for any other codec. Each has one parameter.
static std::unique_ptr<Sparsifier> MakeSparsifier(const std::string& name,
                                                  const CodecParams& params) {
  if (name == "adapsparse") return make_unique<AdapSparseCodec>(params);
  if (name == "randomk") return make_unique<RandomKCodec>(params);
  if (name == "threshold") return make_unique<ThresholdCodec>(params);
  if (name == "topk") return make_unique<TopKCodec>(params);
  return nullptr;
}

// AdapSparse has no residual, and needs a coder without bias.
static std::unique_ptr<Codec> MakeCoder(const std::string& sparsifier, const std::string& name,
                                        const CodecParams& params) {
  if (name == "fp16") return make_unique<QuantisingCodec<ScaledHalves>>(params);
  if (sparsifier == "adapsparse") return MakeCodec(name, params);
  if (name == "terngrad") return make_unique<QuantisingCodec<NearestSteps<false>>>(CodecParams{1});
  if (name != "qsgd") return MakeCodec(name, params);
  if (Param(params, "quantum_num", 1, 32767) > 127) {
    return make_unique<QuantisingCodec<NearestSteps<true>>>(params);
  }
  return make_unique<QuantisingCodec<NearestSteps<false>>>(params);
}

std::unique_ptr<Codec> MakeCodec(const std::string& name, const CodecParams& params) {
  const size_t plus = name.find('+');
  const std::string first = name.substr(0, plus);
  if (std::unique_ptr<Sparsifier> sparsifier = MakeSparsifier(first, params)) {
    if (plus == std::string::npos) return sparsifier;
    auto coder = MakeCoder(first, name.substr(plus + 1), {params.begin() + 1, params.end()});
    return make_unique<StackedCodec>(std::move(sparsifier), std::move(coder));
  }
  const auto exceeds = [&](double limit) { return !params.empty() && params[0] > limit; };
  if (name == "adaq") return make_unique<AdaqCodec>(params);
  if (name == "efsignsgd") return make_unique<QuantisingCodec<ScaledSign>>(params);
  if (name == "fp16") return make_unique<CastCodec<Float16Format>>(params);
  if (name == "inceptionn") return make_unique<InceptionnCodec>(params);
  if (name == "natural") return make_unique<QuantisingCodec<Natural>>(params);
  if (name == "none") return make_unique<CastCodec<Float32Format>>(params);
  if (name == "onebit") return make_unique<QuantisingCodec<GroupMeans>>(params);
  if (name == "qsgd" && exceeds(127)) return make_unique<QuantisingCodec<Qsgd<true>>>(params);
  if (name == "qsgd") return make_unique<QuantisingCodec<Qsgd<false>>>(params);
  if (name == "signsgd") return make_unique<QuantisingCodec<SignSgd>>(params);
  if (name == "signum") return make_unique<QuantisingCodec<Signum>>(params);
  if (name == "sketch" && exceeds(256)) return make_unique<SketchCodec<true>>(params);
  if (name == "sketch") return make_unique<SketchCodec<false>>(params);
  if (name == "terngrad") return make_unique<QuantisingCodec<TernGrad>>(params);
  if (name == "u8bit") return make_unique<QuantisingCodec<U8Bit>>(params);
  throw std::invalid_argument("there is no codec '" + name + "'");
}

std::unique_ptr<LowRankKernels> MakeLowRank() { return make_unique<PowerSgd>(); }

}  // namespace GRADWIRE_ISA
}  // namespace gradwire
