// The interface of PowerSGD's three passes over a tensor, between which the ranks sum P and Q.
//
// The paper's matrix M is output channels x everything else. Channels are TensorFlow's last axis,
// so a tensor holds M transposed: `rows` runs of `channels` elements. P has `rank` columns of
// `channels` floats, one after the other, and Q as many of `rows` floats.
#pragma once

#include <algorithm>
#include <memory>

#include "kernels/codec.h"

namespace gradwire {

struct Factoring {
  // A vector has one row. A tensor whose factors would be no smaller gets rank 0, and travels whole
  // in the place of P.
  static Factoring Of(size_t size, size_t channels, size_t most_rank) {
    const size_t rows = size == 0 ? 0 : size / channels;
    const size_t rank = std::min({rows, channels, most_rank});
    return {rows, channels, rank * (rows + channels) < size ? rank : 0};
  }

  size_t size() const { return rows * channels; }
  size_t p_size() const { return rank == 0 ? size() : rank * channels; }
  size_t q_size() const { return rank * rows; }

  size_t rows;
  size_t channels;
  size_t rank;
};

// Gram-Schmidt. A column that the earlier ones span becomes zeros. An Inf or NaN spreads.
void Orthonormalise(float* columns, size_t count, size_t length);

// The Q to start a step from: the columns of the last one at unit length, so that M Q is of M's
// size and not its square. A column of zeros, as in the first step or after a zero gradient, would
// stay zero for good, and is drawn from a Gaussian that depends on `seed` alone.
void WarmStart(const float* last, size_t count, size_t length, uint64_t seed, float* columns);

// What the last pass reads and writes, with D = P Q' / ranks.
struct Expansion {
  const float* p;
  const float* q;
  float ranks;
  // Holds M, and is left holding M - D. It may be null.
  float* residual;
  // next = decay * now + D.
  Carried momentum;
  // (D + the next momentum, if one is kept) * factor.
  float* result;
  float factor;
};

// No result depends on the instruction set or the number of threads.
class LowRankKernels {
 public:
  virtual ~LowRankKernels() = default;

  // Writes P = M Q, and M as the next residual. Without a residual, M is the gradient itself.
  // P is not finite if M is not, or is so large that M - D might not be.
  virtual void Project(const Factoring& shape, const Source& source, const float* q,
                       const Workers& workers, float* p) const = 0;

  // Makes the columns of `p` orthonormal, and writes Q = M' P.
  virtual void Refine(const Factoring& shape, const float* m, float* p, const Workers& workers,
                      float* q) const = 0;

  // Returns whether all that it wrote is finite. Every rank gets the same answer.
  virtual bool Expand(const Factoring& shape, const Expansion& expansion,
                      const Workers& workers) const = 0;
};

using LowRankFactory = std::unique_ptr<LowRankKernels>();

}  // namespace gradwire
