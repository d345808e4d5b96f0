// The work on PowerSGD's thin factors. It is a small share of the whole, and done in float64.
#pragma once

#include <cstddef>
#include <cstdint>

namespace gradwire {

// Gram-Schmidt. A column that the earlier ones span becomes zeros. An Inf or NaN spreads.
void Orthonormalise(float* columns, size_t count, size_t length);

// The Q to start a step from: the columns of the last one at unit length, so that M Q is of M's
// size and not its square. A column of zeros, as in the first step or after a zero gradient, would
// stay zero for good, and is drawn from a Gaussian that depends on `seed` alone.
void WarmStart(const float* last, size_t count, size_t length, uint64_t seed, float* columns);

}  // namespace gradwire
