// The arithmetic that ends an exchange of updates. docs/updates.md has the rule.
#pragma once

#include <cstddef>

#include "kernels/workers.h"

namespace gradwire {

// anchor += change, and then weights = anchor + share * unsent. `weights` may be `change`.
void MoveAnchor(const float* change, const float* unsent, float share, size_t size,
                const Workers& workers, float* anchor, float* weights);

}  // namespace gradwire
