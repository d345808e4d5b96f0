#include "kernels/state.h"

#include <algorithm>
#include <stdexcept>
#include <utility>

#include "kernels/bytes.h"

namespace gradwire {

float* Slot::Current(size_t size) {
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

const float* Slot::Peek(size_t size) { return current_.size() == 0 ? nullptr : Current(size); }

void Slot::Begin(Staging staging, int64_t run) {
  if (staging_ != Staging::kNothing && staged_by_run_ == run) {
    throw std::invalid_argument("two tensors of one run use '" + name_ +
                                "'. Give each tensor its own name.");
  }
  staging_ = staging;
  staged_by_run_ = run;
}

float* Slot::Stage(size_t size, int64_t run) {
  Current(size);
  Begin(Staging::kAll, run);
  staged_.Resize(size);
  return staged_.data();
}

float* Slot::Staged(size_t size) {
  if (staging_ != Staging::kAll || staged_.size() != size) {
    throw std::logic_error("'" + name_ + "' has no staged value of this size");
  }
  return staged_.data();
}

const float* Slot::TakeStaged(size_t size, int64_t run) {
  const bool is_staged = staging_ == Staging::kAll && staged_by_run_ == run;
  const float* const values = is_staged ? Staged(size) : nullptr;
  staging_ = Staging::kNothing;
  return values;
}

void Slot::StageRows(size_t size, std::vector<uint32_t> rows, Buffer<float> values, int64_t run) {
  Peek(size);
  Begin(Staging::kRows, run);
  table_size_ = size;
  staged_rows_ = std::move(rows);
  staged_ = std::move(values);
}

void Slot::Settle(bool adopt) {
  if (adopt && staging_ == Staging::kAll) std::swap(current_, staged_);
  if (adopt && staging_ == Staging::kRows) AdoptRows();
  staging_ = Staging::kNothing;
}

void Slot::AdoptRows() {
  if (staged_.size() == 0) return;
  if (current_.size() == 0 && LargestMagnitude(staged_.data(), staged_.size()) == 0) return;
  Current(table_size_);
  const size_t width = staged_.size() / staged_rows_.size();
  for (size_t i = 0; i < staged_rows_.size(); ++i) {
    std::copy_n(&staged_[i * width], width, &current_[staged_rows_[i] * width]);
  }
}

void Slot::Assign(const float* values, size_t size) {
  current_.Resize(size);
  std::copy_n(values, size, current_.data());
  staging_ = Staging::kNothing;
}

}  // namespace gradwire
