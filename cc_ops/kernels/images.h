// Image arithmetic, each in one pass. Every processor gives the same pixels.
#pragma once

#include <cstddef>
#include <cstdint>

namespace gradwire {

// Sides are at least 1, and there are 1 or 3 channels. Pixels are stored row by row.
struct Resampling {
  size_t height, width, channels;
  size_t size;  // Of the square result.
  bool flip;
  // A pixel becomes pixel * mix + offset. One channel uses mix[0][0].
  float mix[3][3];
  float offset;
};

// Bilinear, between pixel centres. Bytes are rounded and kept from 0 to 255; floats are neither.
void Resample(const Resampling& plan, const uint8_t* image, uint8_t* result);
void Resample(const Resampling& plan, const float* image, float* result);

// result[i] = bytes[i] * scale + offsets[i % 3].
void ScaleBytes(const uint8_t* bytes, size_t count, float scale, const float* offsets,
                float* result);

}  // namespace gradwire
