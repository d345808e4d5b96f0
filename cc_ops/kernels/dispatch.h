// Chooses, at run time, among the builds of the codecs. All of them give the same bytes.
#pragma once

#include "kernels/codec.h"

namespace gradwire {

struct InstructionSet {
  const char* name;
  CodecFactory* make_codec;
};

// The best one that this processor has, but no better than $GRADWIRE_SIMD names.
InstructionSet ChooseInstructionSet();

// codecs/registry.cc, compiled once for each.
namespace portable {
CodecFactory MakeCodec;
}
namespace avx2 {
CodecFactory MakeCodec;
}
namespace avx512 {
CodecFactory MakeCodec;
}

}  // namespace gradwire
