// What one rank remembers between steps, such as a tensor's residual.
#pragma once

#include <algorithm>
#include <cstdint>
#include <mutex>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

#include "kernels/buffer.h"
#include "kernels/bytes.h"

namespace gradwire {

// A vector of floats that starts as zeros. A step writes its next value into a second buffer, and
// the buffers swap only once every rank's gradients are known to be finite.
// The caller holds `mutex` while it uses a method or a pointer that one returned.
class Slot {
 public:
  explicit Slot(std::string name) : name_(std::move(name)) {}

  // Throws std::invalid_argument if the slot already has another size.
  float* Current(size_t size) {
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

  // Like Current, but null, which stands for zeros, while the slot has no memory.
  const float* Peek(size_t size) { return current_.size() == 0 ? nullptr : Current(size); }

  // The buffer for the value that Settle may adopt. `run` identifies the session run.
  float* Stage(size_t size, int64_t run) {
    Current(size);
    Begin(Staging::kAll, run);
    staged_.Resize(size);
    return staged_.data();
  }

  // That buffer again, for a later op of the same step. Throws std::logic_error if there is none.
  float* Staged(size_t size) {
    if (staging_ != Staging::kAll || staged_.size() != size) {
      throw std::logic_error("'" + name_ + "' has no staged value of this size");
    }
    return staged_.data();
  }

  // Ends the staging, and leaves the slot as it was. Returns what `run` had staged, or null.
  const float* TakeStaged(size_t size, int64_t run) {
    const bool is_staged = staging_ == Staging::kAll && staged_by_run_ == run;
    const float* const values = is_staged ? Staged(size) : nullptr;
    staging_ = Staging::kNothing;
    return values;
  }

  // Offers new `values` for some rows of a table of `size` elements. Settle copies them in, so the
  // cost follows the rows. A table that has only ever been given zeros takes no memory.
  void StageRows(size_t size, std::vector<uint32_t> rows, Buffer<float> values, int64_t run) {
    Peek(size);
    Begin(Staging::kRows, run);
    table_size_ = size;
    staged_rows_ = std::move(rows);
    staged_ = std::move(values);
  }

  void Settle(bool adopt) {
    if (adopt && staging_ == Staging::kAll) std::swap(current_, staged_);
    if (adopt && staging_ == Staging::kRows) AdoptRows();
    staging_ = Staging::kNothing;
  }

  // Empty before the first use.
  const Buffer<float>& value() const { return current_; }

  void Assign(const float* values, size_t size) {
    current_.Resize(size);
    std::copy_n(values, size, current_.data());
    staging_ = Staging::kNothing;
  }

  std::mutex mutex;

 private:
  enum class Staging { kNothing, kAll, kRows };

  void Begin(Staging staging, int64_t run) {
    if (staging_ != Staging::kNothing && staged_by_run_ == run) {
      throw std::invalid_argument("two tensors of one run use '" + name_ +
                                  "'. Give each tensor its own name.");
    }
    staging_ = staging;
    staged_by_run_ = run;
  }

  void AdoptRows() {
    if (staged_.size() == 0) return;
    if (current_.size() == 0 && LargestMagnitude(staged_.data(), staged_.size()) == 0) return;
    Current(table_size_);
    const size_t width = staged_.size() / staged_rows_.size();
    for (size_t i = 0; i < staged_rows_.size(); ++i) {
      std::copy_n(&staged_[i * width], width, &current_[staged_rows_[i] * width]);
    }
  }

  std::string name_;
  Buffer<float> current_;
  Buffer<float> staged_;
  Staging staging_ = Staging::kNothing;
  std::vector<uint32_t> staged_rows_;
  size_t table_size_ = 0;
  int64_t staged_by_run_ = 0;
};

}  // namespace gradwire
