// Disjoint sets of numbers, each named by one of its members.
#pragma once

#include <numeric>
#include <vector>

namespace gradwire {
namespace fusion {

class Groups {
 public:
  explicit Groups(size_t count) : parents_(count) {
    std::iota(parents_.begin(), parents_.end(), 0);
  }

  size_t Find(size_t member) {
    while (parents_[member] != member) member = parents_[member] = parents_[parents_[member]];
    return member;
  }

  void Unite(size_t one, size_t other) {
    const size_t root = Find(one);
    parents_[Find(other)] = root;
  }

 private:
  std::vector<size_t> parents_;
};

}  // namespace fusion
}  // namespace gradwire
