#include "kernels/images.h"

#include <emmintrin.h>

#include <algorithm>
#include <cstring>
#include <vector>

#include "kernels/bytes.h"

namespace gradwire {
namespace {

// A pixel is handled as four floats, of which those past its channels are ignored.
constexpr size_t kLanes = 4;

struct Neighbours {
  size_t first, second;
  float share;  // The second's.
};

Neighbours Around(size_t place, size_t from, size_t to) {
  const double scale = static_cast<double>(from) / static_cast<double>(to);
  const double centre = std::max(0.0, (static_cast<double>(place) + 0.5) * scale - 0.5);
  const size_t first = std::min(static_cast<size_t>(centre), from - 1);
  const auto share = static_cast<float>(centre - static_cast<double>(first));
  return {first, std::min(first + 1, from - 1), share};
}

__m128 Blend(__m128 first, __m128 second, __m128 share) { return first + (second - first) * share; }

__m128 LoadFour(const float* values) { return _mm_loadu_ps(values); }

__m128 LoadFour(const uint8_t* values) {
  const __m128i bytes = _mm_cvtsi32_si128(LoadUnaligned<int>(values)), zero = _mm_setzero_si128();
  return _mm_cvtepi32_ps(_mm_unpacklo_epi16(_mm_unpacklo_epi8(bytes, zero), zero));
}

void StoreFour(__m128 values, float* place) { _mm_storeu_ps(place, values); }

void StoreFour(__m128 values, uint8_t* place) {
  const __m128i words = _mm_packs_epi32(_mm_cvtps_epi32(values), _mm_setzero_si128());
  StoreUnaligned(place, _mm_cvtsi128_si32(_mm_packus_epi16(words, words)));
}

template <typename T>
void BlendRows(const T* upper, const T* lower, float share, size_t length, float* line) {
  const __m128 shares = _mm_set1_ps(share);
  size_t at = 0;
  for (; at + kLanes <= length; at += kLanes) {
    StoreFour(Blend(LoadFour(upper + at), LoadFour(lower + at), shares), line + at);
  }
  for (; at < length; ++at) {
    const auto first = static_cast<float>(upper[at]);
    line[at] = first + (static_cast<float>(lower[at]) - first) * share;
  }
}

template <size_t kChannels, typename T>
void ResampleWith(const Resampling& plan, const T* image, T* result) {
  const size_t size = plan.size, length = plan.width * kChannels;
  std::vector<Neighbours> columns(size);
  for (size_t x = 0; x < size; ++x) {
    columns[plan.flip ? size - 1 - x : x] = Around(x, plan.width, size);
  }
  __m128 mix[3];
  for (size_t c = 0; c < 3; ++c) {
    mix[c] = _mm_setr_ps(plan.mix[c][0], plan.mix[c][1], plan.mix[c][2], 0);
  }
  const __m128 offset = _mm_set1_ps(plan.offset);
  // Both have room for the lanes past their last pixel.
  std::vector<float> line(length + kLanes);
  std::vector<T> row(size * kChannels + kLanes);

  for (size_t y = 0; y < size; ++y) {
    const Neighbours rows = Around(y, plan.height, size);
    BlendRows(image + rows.first * length, image + rows.second * length, rows.share, length,
              line.data());
    const float* blended = line.data();
    T* place = row.data();
    for (const Neighbours& column : columns) {
      const __m128 pixel =
          Blend(LoadFour(blended + column.first * kChannels),
                LoadFour(blended + column.second * kChannels), _mm_set1_ps(column.share));
      __m128 tinted = offset + _mm_shuffle_ps(pixel, pixel, 0x00) * mix[0];
      if (kChannels == 3) {
        tinted += _mm_shuffle_ps(pixel, pixel, 0x55) * mix[1] +
                  _mm_shuffle_ps(pixel, pixel, 0xAA) * mix[2];
      }
      StoreFour(tinted, place);
      place += kChannels;
    }
    std::memcpy(result + y * size * kChannels, row.data(), size * kChannels * sizeof(T));
  }
}

}  // namespace

void Resample(const Resampling& plan, const uint8_t* image, uint8_t* result) {
  (plan.channels == 3 ? ResampleWith<3, uint8_t> : ResampleWith<1, uint8_t>)(plan, image, result);
}

void Resample(const Resampling& plan, const float* image, float* result) {
  (plan.channels == 3 ? ResampleWith<3, float> : ResampleWith<1, float>)(plan, image, result);
}

void ScaleBytes(const uint8_t* bytes, size_t count, float scale, const float* offsets,
                float* result) {
  const float red = offsets[0], green = offsets[1], blue = offsets[2];
  const __m128 scales = _mm_set1_ps(scale);
  const __m128 first = {red, green, blue, red}, second = {green, blue, red, green},
               third = {blue, red, green, blue};
  size_t at = 0;
  for (; at + 3 * kLanes <= count; at += 3 * kLanes) {
    StoreFour(LoadFour(bytes + at) * scales + first, result + at);
    StoreFour(LoadFour(bytes + at + kLanes) * scales + second, result + at + kLanes);
    StoreFour(LoadFour(bytes + at + 2 * kLanes) * scales + third, result + at + 2 * kLanes);
  }
  for (; at < count; ++at) result[at] = static_cast<float>(bytes[at]) * scale + offsets[at % 3];
}

}  // namespace gradwire
