// The threads that a kernel may use. No result depends on how many there are.
#pragma once

#include <algorithm>
#include <cstddef>
#include <functional>

namespace gradwire {

// Kernels work through a tensor in blocks that fit the first-level cache.
constexpr size_t kBlock = 2048;

class Workers {
 public:
  using Task = std::function<void(size_t part, size_t begin, size_t end)>;

  virtual ~Workers() = default;

  // How many parts Split makes of `size` elements.
  size_t Parts(size_t size) const {
    constexpr size_t kWorthAThread = size_t{1} << 17;
    return std::max<size_t>(1, std::min(threads(), size / kWorthAThread));
  }

  // Runs `task` on consecutive parts of [0, size), each starting on a block.
  void Split(size_t size, const Task& task) const {
    const size_t parts = Parts(size);
    if (parts == 1) return task(0, 0, size);
    const size_t blocks = (size + kBlock - 1) / kBlock;
    const auto edge = [&](size_t part) { return std::min(size, blocks * part / parts * kBlock); };
    Run(parts, [&](size_t part) { task(part, edge(part), edge(part + 1)); });
  }

 protected:
  virtual size_t threads() const { return 1; }

  // Calls task(0) ... task(count - 1), waits for them, and rethrows what any of them threw.
  virtual void Run(size_t count, const std::function<void(size_t)>& task) const {
    for (size_t part = 0; part < count; ++part) task(part);
  }
};

}  // namespace gradwire
