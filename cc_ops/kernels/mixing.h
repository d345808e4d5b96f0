// SplitMix64 (Steele, Lea and Flood 2014): consecutive inputs give unrelated outputs.
#pragma once

#include <cstdint>

namespace gradwire {

inline uint64_t Mix(uint64_t x) {
  x = (x + 1) * 0x9e3779b97f4a7c15u;
  x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9u;
  x = (x ^ x >> 27) * 0x94d049bb133111ebu;
  return x ^ x >> 31;
}

}  // namespace gradwire
