#include "kernels/anchor.h"

#include <cstdint>

#include "kernels/bytes.h"

namespace gradwire {
namespace {

// Memory sets the pace, so the vectors that every processor has will do.
using Quad = float __attribute__((vector_size(16)));
constexpr size_t kLine = 16;

bool IsZeroLine(const float* values) {
  uint64_t bits = 0;
#pragma GCC unroll 8
  for (size_t i = 0; i < kLine; i += 2) bits |= LoadUnaligned<uint64_t>(values + i);
  return bits == 0;
}

}  // namespace

void MoveAnchor(const float* change, const float* unsent, float share, size_t size,
                const Workers& workers, float* anchor, float* weights) {
  workers.Split(size, [=](size_t, size_t begin, size_t end) {
    size_t line = begin;
    for (; line + kLine <= end; line += kLine) {
      // Most of a sparse change is zeros, and a line that is not written is not sent to memory.
      const bool moves = !IsZeroLine(change + line);
#pragma GCC unroll 4
      for (size_t i = line; i < line + kLine; i += 4) {
        Quad moved = LoadUnaligned<Quad>(anchor + i);
        if (moves) StoreUnaligned(anchor + i, moved += LoadUnaligned<Quad>(change + i));
        StoreUnaligned(weights + i, moved + share * LoadUnaligned<Quad>(unsent + i));
      }
    }
    for (size_t i = line; i < end; ++i) weights[i] = (anchor[i] += change[i]) + share * unsent[i];
  });
}

}  // namespace gradwire
