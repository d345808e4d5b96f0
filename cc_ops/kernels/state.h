// What one rank remembers between steps, such as a tensor's residual.
#pragma once

#include <cstdint>
#include <mutex>
#include <string>
#include <unordered_map>

#include "kernels/buffer.h"

namespace gradwire {

// A vector of floats that starts as zeros. A step writes its next value into a second buffer, and
// the buffers swap only once every rank's gradients are known to be finite.
// The caller holds `mutex` while it uses a method or a pointer that one returned.
class Slot {
 public:
  explicit Slot(std::string name) : name_(std::move(name)) {}

  // Throws std::invalid_argument if the slot already has another size.
  const float* Current(size_t size);

  // The buffer for the value that Settle may adopt. `run` identifies the session run.
  float* Stage(size_t size, int64_t run);

  // That buffer again, for a later op of the same step. Throws std::logic_error if there is none.
  float* Staged(size_t size);

  void Settle(bool adopt);

  // Empty before the first use.
  const Buffer<float>& value() const { return current_; }
  void Assign(const float* values, size_t size);

  std::mutex mutex;

 private:
  std::string name_;
  Buffer<float> current_;
  Buffer<float> staged_;
  bool is_staged_ = false;
  int64_t staged_by_run_ = 0;
};

class RankState {
 public:
  // Makes the slot on first use. It lives as long as this object.
  Slot& operator[](const std::string& name);

 private:
  std::mutex mutex_;
  std::unordered_map<std::string, Slot> slots_;
};

}  // namespace gradwire
