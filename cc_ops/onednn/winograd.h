// 3x3 convolutions at stride 1 by Winograd's F(4x4, 3x3), with a quarter of the multiplications.
// oneDNN has no such kernel for x86 processors.
#pragma once

#include "onednn/convolution.h"

namespace gradwire {
namespace winograd {

constexpr int64_t kFewestLanes = 8;
constexpr int64_t kTileSide = 4;

// winograd.cc is compiled for each. The input's channels must fill its vectors.
struct Kernel {
  size_t (*workspace_bytes)(Unknown unknown, const Geometry& geometry, int threads);
  // The result does not depend on the number of threads. Of the activations, it applies ReLU alone.
  void (*run)(const ConvolutionKind& kind, const Geometry& geometry,
              const ConvolutionTensors& tensors, char* workspace, ThreadPool& pool);
};

extern const Kernel kAvx2, kAvx512;

}  // namespace winograd
}  // namespace gradwire
