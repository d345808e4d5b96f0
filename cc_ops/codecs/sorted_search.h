// A binary search of ascending edges, for a vector of values at once.
#pragma once

#include <limits>
#include <vector>

#include "codecs/bit_planes.h"

namespace gradwire {
namespace GRADWIRE_ISA {

// Lookup reads past the end of a table that is smaller than this.
constexpr size_t kTablePadding = 32;

// The edges as a complete binary tree in which node j has children 2j and 2j + 1, so that each
// level is one small table.
inline std::vector<float> SearchTree(const std::vector<float>& edges, unsigned depth) {
  std::vector<float> tree((size_t{1} << depth) + kTablePadding,
                          std::numeric_limits<float>::infinity());
  for (unsigned level = 0; level < depth; ++level) {
    for (size_t place = 0; place < size_t{1} << level; ++place) {
      const size_t edge = ((2 * place + 1) << (depth - 1 - level)) - 1;
      if (edge < edges.size()) tree[(size_t{1} << level) + place] = edges[edge];
    }
  }
  return tree;
}

// How many edges are below each value.
GRADWIRE_INLINE Ints EdgesBelow(const float* tree, unsigned depth, Floats values) {
  Ints place = {};
#pragma GCC unroll 8
  for (unsigned level = 0; level < depth; ++level) {
    const size_t nodes = size_t{1} << level;
    place = 2 * place - (Lookup(tree + nodes, nodes, place) < values);
  }
  return place;
}

}  // namespace GRADWIRE_ISA
}  // namespace gradwire
