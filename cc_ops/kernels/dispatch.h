// Chooses, at run time, among the builds of the codecs. All of them give the same bytes.
#pragma once

#include "kernels/codec.h"
#include "kernels/low_rank.h"

namespace gradwire {

struct InstructionSet {
  const char* name;
  CodecFactory* make_codec;
  LowRankFactory* make_low_rank;
};

// The best one that this processor has, but no better than $GRADWIRE_SIMD names.
InstructionSet ChooseInstructionSet();

// codecs/registry.cc, compiled once for each.
namespace portable {
CodecFactory MakeCodec;
LowRankFactory MakeLowRank;
}  // namespace portable
namespace avx2 {
CodecFactory MakeCodec;
LowRankFactory MakeLowRank;
}  // namespace avx2
namespace avx512 {
CodecFactory MakeCodec;
LowRankFactory MakeLowRank;
}  // namespace avx512

}  // namespace gradwire
