#include "kernels/state.h"

#include <algorithm>
#include <stdexcept>
#include <tuple>
#include <utility>

namespace gradwire {

const float* Slot::Current(size_t size) {
  if (current_.size() == 0) {
    current_.Resize(size);
    std::fill_n(current_.data(), size, 0.0f);
  }
  if (current_.size() != size) {
    throw std::invalid_argument("'" + name_ + "' holds " + std::to_string(current_.size()) +
                                " elements, but its tensor has " + std::to_string(size) +
                                ". A name must always stand for the same tensor.");
  }
  return current_.data();
}

float* Slot::Stage(size_t size, int64_t run) {
  if (is_staged_ && staged_by_run_ == run) {
    throw std::invalid_argument("two tensors of one run use '" + name_ +
                                "'. Give each tensor its own name.");
  }
  Current(size);
  staged_.Resize(size);
  is_staged_ = true;
  staged_by_run_ = run;
  return staged_.data();
}

float* Slot::Staged(size_t size) {
  if (!is_staged_ || staged_.size() != size) {
    throw std::logic_error("'" + name_ + "' has no staged value of this size");
  }
  return staged_.data();
}

void Slot::Settle(bool adopt) {
  if (is_staged_ && adopt) std::swap(current_, staged_);
  is_staged_ = false;
}

void Slot::Assign(const float* values, size_t size) {
  current_.Resize(size);
  std::copy_n(values, size, current_.data());
  is_staged_ = false;
}

Slot& RankState::operator[](const std::string& name) {
  const std::lock_guard<std::mutex> lock(mutex_);
  const auto found = slots_.find(name);
  if (found != slots_.end()) return found->second;
  return slots_.emplace(std::piecewise_construct, std::tie(name), std::tie(name)).first->second;
}

}  // namespace gradwire
