// The threads that a kernel may use. No result depends on how many there are.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstddef>
#include <functional>
#include <vector>

#include "kernels/buffer.h"
#include "kernels/bytes.h"

namespace gradwire {

// Kernels work through a tensor in blocks that fit the first-level cache.
constexpr size_t kBlock = 2048;

// A thread gets whole stripes, and sums are formed stripe by stripe.
constexpr size_t kStripe = 32 * kBlock;

class Workers {
 public:
  using Task = std::function<void(size_t part, size_t begin, size_t end)>;

  virtual ~Workers() = default;

  // How many parts Split makes of `size` elements.
  size_t Parts(size_t size) const {
    constexpr size_t kWorthAThread = size_t{1} << 17;
    return std::max<size_t>(1, std::min(threads(), size / kWorthAThread));
  }

  // Runs `task` on consecutive parts of [0, size), each starting on a stripe.
  void Split(size_t size, const Task& task) const {
    const size_t parts = Parts(size);
    if (parts == 1) return task(0, 0, size);
    const size_t stripes = (size + kStripe - 1) / kStripe;
    const auto edge = [&](size_t part) { return std::min(size, stripes * part / parts * kStripe); };
    Run(parts, [&](size_t part) { task(part, edge(part), edge(part + 1)); });
  }

  // Splits like Split. Returns whether check(begin, end) was true of every part.
  bool All(size_t size, const std::function<bool(size_t, size_t)>& check) const {
    std::atomic<bool> all{true};
    Split(size, [&](size_t, size_t begin, size_t end) {
      if (!check(begin, end)) all = false;
    });
    return all;
  }

  // Returns work(begin, end) of each stripe, in order.
  template <typename Work>
  auto ByStripe(size_t size, Work work) const {
    std::vector<decltype(work(size, size))> results((size + kStripe - 1) / kStripe);
    Split(size, [&](size_t, size_t begin, size_t end) {
      for (size_t at = begin; at < end; at += kStripe) {
        results[at / kStripe] = work(at, std::min(end, at + kStripe));
      }
    });
    return results;
  }

 protected:
  virtual size_t threads() const { return 1; }

  // Calls task(0) ... task(count - 1), waits for them, and rethrows what any of them threw.
  virtual void Run(size_t count, const std::function<void(size_t)>& task) const {
    for (size_t part = 0; part < count; ++part) task(part);
  }
};

// Lets several threads write a payload whose length is not known beforehand.
// Appends what write(begin, end, writer) gives for each part, at most a float an element.
// The first part writes in place. Returns whether every call returned true.
template <typename Write>
bool AppendInParts(size_t size, const Workers& workers, Writer* payload, Write write) {
  std::vector<Buffer<uint8_t>> later(workers.Parts(size));
  std::atomic<bool> all{true};
  workers.Split(size, [&](size_t part, size_t begin, size_t end) {
    const size_t room = part == 0 ? 0 : (end - begin) * sizeof(float);
    later[part].Resize(room);
    Writer own(later[part].data(), room);
    if (!write(begin, end, part == 0 ? payload : &own)) all = false;
    later[part].Resize(own.size());
  });
  for (const Buffer<uint8_t>& part : later) payload->Put(part.data(), part.size());
  return all;
}

}  // namespace gradwire
