// 3x3 convolutions at stride 1 by Winograd's F(4x4, 3x3), with a quarter of the multiplications.
// oneDNN has no such kernel for x86 processors.
#pragma once

#include "onednn/convolution.h"

namespace gradwire {
namespace winograd {

// Both need AVX2 and FMA, and a number of input channels that is a multiple of kLanes.
constexpr int64_t kLanes = 8;
constexpr int64_t kTileSide = 4;

size_t WorkspaceBytes(Unknown unknown, const Geometry& geometry, int threads);

// The result does not depend on the number of threads. Of the activations, it takes ReLU alone.
void Run(const ConvolutionKind& kind, const Geometry& geometry, const ConvolutionTensors& tensors,
         char* workspace, ThreadPool& pool);

}  // namespace winograd
}  // namespace gradwire
