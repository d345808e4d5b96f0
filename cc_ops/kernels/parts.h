// Lets several threads write a payload whose length is not known beforehand.
#pragma once

#include <atomic>
#include <vector>

#include "kernels/buffer.h"
#include "kernels/bytes.h"
#include "kernels/workers.h"

namespace gradwire {

// Appends what write(begin, end, writer) gives for each part, at most `width` bytes an element.
// The first part writes in place. Returns whether every call returned true.
template <typename Write>
bool AppendInParts(size_t size, size_t width, const Workers& workers, Writer* payload,
                   Write write) {
  std::vector<Buffer<uint8_t>> later(workers.Parts(size));
  std::atomic<bool> all{true};
  workers.Split(size, [&](size_t part, size_t begin, size_t end) {
    const size_t room = part == 0 ? 0 : (end - begin) * width;
    later[part].Resize(room);
    Writer own(later[part].data(), room);
    if (!write(begin, end, part == 0 ? payload : &own)) all = false;
    later[part].Resize(own.size());
  });
  for (const Buffer<uint8_t>& part : later) payload->Put(part.data(), part.size());
  return all;
}

}  // namespace gradwire
