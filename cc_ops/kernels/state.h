// What one rank remembers between steps, such as a tensor's residual.
#pragma once

#include <cstdint>
#include <mutex>
#include <string>
#include <vector>

#include "kernels/buffer.h"

namespace gradwire {

// A vector of floats that starts as zeros. A step writes its next value into a second buffer, and
// the buffers swap only once every rank's gradients are known to be finite.
// The caller holds `mutex` while it uses a method or a pointer that one returned.
class Slot {
 public:
  explicit Slot(std::string name) : name_(std::move(name)) {}

  // Throws std::invalid_argument if the slot already has another size.
  float* Current(size_t size);

  // Like Current, but null, which stands for zeros, while the slot has no memory.
  const float* Peek(size_t size);

  // The buffer for the value that Settle may adopt. `run` identifies the session run.
  float* Stage(size_t size, int64_t run);

  // That buffer again, for a later op of the same step. Throws std::logic_error if there is none.
  float* Staged(size_t size);

  // Ends the staging, and leaves the slot as it was. Returns what `run` had staged, or null.
  const float* TakeStaged(size_t size, int64_t run);

  // Offers new `values` for some rows of a table of `size` elements. Settle copies them in, so the
  // cost follows the rows. A table that has only ever been given zeros takes no memory.
  void StageRows(size_t size, std::vector<uint32_t> rows, Buffer<float> values, int64_t run);

  void Settle(bool adopt);

  // Empty before the first use.
  const Buffer<float>& value() const { return current_; }
  void Assign(const float* values, size_t size);

  std::mutex mutex;

 private:
  enum class Staging { kNothing, kAll, kRows };

  void Begin(Staging staging, int64_t run);
  void AdoptRows();

  std::string name_;
  Buffer<float> current_;
  Buffer<float> staged_;
  Staging staging_ = Staging::kNothing;
  std::vector<uint32_t> staged_rows_;
  size_t table_size_ = 0;
  int64_t staged_by_run_ = 0;
};

}  // namespace gradwire
