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

// For each of a block's `count` values, how many edges are below it. Both arrays have room for a
// whole number of vectors.
//
// Each lookup waits for the one before, so the block descends the tree one level at a time.
inline void CountEdgesBelow(const float* __restrict tree, unsigned depth, const float* values,
                            size_t count, int32_t* __restrict places) {
  const auto descend = [&](auto nodes) __attribute__((always_inline)) {
    const float* const level = tree + nodes;
    for (size_t i = 0; i < count; i += kLanes) {
      const Ints place = nodes == 1 ? Ints{} : Load<Ints>(places + i, kLanes);
      const Floats edges = nodes == 1 ? Floats{} + *level : Lookup(level, nodes, place);
      const Ints left = place + place;
      Store(places + i, edges < Load<Floats>(values + i, kLanes) ? left + 1 : left, kLanes);
    }
  };
  for (size_t nodes = 1; nodes < size_t{1} << depth; nodes *= 2) {
    // The same call, so that the compiler chooses the kind of lookup outside the loop.
    if (nodes == 1) {
      descend(std::integral_constant<size_t, 1>());
    } else if (nodes <= 8) {
      descend(nodes);
    } else if (nodes == 16) {
      descend(std::integral_constant<size_t, 16>());
    } else if (nodes == 32) {
      descend(std::integral_constant<size_t, 32>());
    } else {
      descend(nodes);
    }
  }
}

}  // namespace GRADWIRE_ISA
}  // namespace gradwire
