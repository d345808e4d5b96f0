// PowerSGD (Vogels et al. 2019): the passes that kernels/low_rank.h describes.
#pragma once

#include <limits>

#include "codecs/feedback.h"
#include "kernels/buffer.h"
#include "kernels/low_rank.h"

namespace gradwire {
namespace GRADWIRE_ISA {

class PowerSgd : public LowRankKernels {
 public:
  void Project(const Factoring& shape, const Source& source, const float* q, const Workers& workers,
               float* p) const override {
    if (shape.rank == 0) {
      const Feedback feedback(source);
      return ForEachVector(0, shape.size(), [&](size_t i, auto lanes) {
        Store(p + i, feedback.Compensated(i, lanes), lanes);
      });
    }
    const size_t width = shape.p_size(), bands = BandsBefore(shape, shape.size());
    Buffer<float> sums(bands * width);
    const bool fits = AllBands(shape, workers, [&](size_t band, size_t first, size_t last) {
      return ProjectRows(shape, source, q, first, last, sums.data() + band * width);
    });
    std::fill_n(p, width, fits ? 0 : std::numeric_limits<float>::quiet_NaN());
    for (size_t band = 0; band < bands; ++band) AddScaled(1, &sums[band * width], width, p);
  }

  void Refine(const Factoring& shape, const float* m, float* p, const Workers& workers,
              float* q) const override {
    if (shape.rank == 0) return;
    const size_t channels = shape.channels;
    Orthonormalise(p, shape.rank, channels);
    AllBands(shape, workers, [&](size_t, size_t first, size_t last) {
      for (size_t row = first; row < last; ++row) {
        for (size_t k = 0; k < shape.rank; ++k) {
          q[k * shape.rows + row] = Dot(m + row * channels, p + k * channels, channels);
        }
      }
      return true;
    });
  }

  bool Expand(const Factoring& shape, const Expansion& expansion,
              const Workers& workers) const override {
    if (shape.rank == 0) {
      return workers.All(shape.size(), [&](size_t begin, size_t end) {
        return Finish(expansion, begin, end, [&](size_t i, size_t lanes) {
          return Load<Floats>(expansion.p + i, lanes) / expansion.ranks;
        });
      });
    }
    return AllBands(shape, workers, [&](size_t, size_t first, size_t last) {
      return ExpandRows(shape, expansion, first, last);
    });
  }

 private:
  // 2^126. Only this rank sees M - D, so both are held to where it cannot overflow.
  enum : Key { kTooLargeKey = 0x7e800000 };

  // A thread gets whole bands of rows, and sums are formed band by band.
  static size_t BandRows(const Factoring& shape) {
    return std::max<size_t>(32, kStripe / shape.channels);
  }

  // How many bands start before this element.
  static size_t BandsBefore(const Factoring& shape, size_t element) {
    const size_t band_size = BandRows(shape) * shape.channels;
    return (element + band_size - 1) / band_size;
  }

  // Returns whether check(band, first row, row after the last) was true of every band.
  template <typename Check>
  static bool AllBands(const Factoring& shape, const Workers& workers, Check check) {
    const size_t rows = BandRows(shape);
    return workers.All(shape.size(), [&](size_t begin, size_t end) {
      bool all = true;
      for (size_t band = BandsBefore(shape, begin); band < BandsBefore(shape, end); ++band) {
        all &= check(band, band * rows, std::min(shape.rows, (band + 1) * rows));
      }
      return all;
    });
  }

  static GRADWIRE_INLINE void AddScaled(float scale, const float* values, size_t size,
                                        float* sums) {
    ForEachVector(0, size, [&](size_t i, auto lanes) {
      const Floats terms = scale * Load<Floats>(values + i, lanes);
      Store(sums + i, Load<Floats>(sums + i, lanes) + terms, lanes);
    });
  }

  // Element i joins accumulator i % 16 at any vector width.
  static GRADWIRE_INLINE float Dot(const float* a, const float* b, size_t size) {
    constexpr size_t kWidest = 16, kVectors = kWidest / kLanes;
    Floats totals[kVectors] = {};
    size_t i = 0;
    for (; i + kWidest <= size; i += kWidest) {
#pragma GCC unroll 4
      for (size_t vector = 0; vector < kVectors; ++vector) {
        const size_t at = i + vector * kLanes;
        totals[vector] += Load<Floats>(a + at, kLanes) * Load<Floats>(b + at, kLanes);
      }
    }
    float sums[kWidest];
    std::memcpy(sums, totals, sizeof sums);
    for (; i < size; ++i) sums[i % kWidest] += a[i] * b[i];
#pragma GCC unroll 4
    for (size_t half = kWidest / 2; half > 0; half /= 2) {
      for (size_t lane = 0; lane < half; ++lane) sums[lane] += sums[lane + half];
    }
    return sums[0];
  }

  static bool ProjectRows(const Factoring shape, const Source& source, const float* q, size_t first,
                          size_t last, float* p) {
    const Feedback feedback(source);
    const float* const m = source.residual.next ? source.residual.next : source.gradient;
    const size_t channels = shape.channels, rows_in_cache = std::max<size_t>(1, kBlock / channels);
    std::fill_n(p, shape.p_size(), 0.0f);
    Ints largest = {};
    for (size_t row = first; row < last;) {
      const size_t stop = std::min(last, row + rows_in_cache);
      ForEachVector(row * channels, stop * channels, [&](size_t i, auto lanes) {
        const Floats values = feedback.Compensated(i, lanes);
        feedback.Keep(i, values, lanes);
        largest = Max(largest, KeyOf(values));
      });
      for (; row < stop; ++row) {
        for (size_t k = 0; k < shape.rank; ++k) {
          AddScaled(q[k * shape.rows + row], m + row * channels, channels, p + k * channels);
        }
      }
    }
    return Largest(largest) < kTooLargeKey;
  }

  // Forms D a few rows at a time, so that short rows too are finished in whole vectors.
  static bool ExpandRows(const Factoring shape, const Expansion& expansion, size_t first,
                         size_t last) {
    const size_t channels = shape.channels, rows_in_cache = std::max<size_t>(1, kBlock / channels);
    Buffer<float> buffer(std::min(rows_in_cache, last - first) * channels);
    float* const block = buffer.data();
    bool finite = true;
    for (size_t row = first; row < last;) {
      const size_t stop = std::min(last, row + rows_in_cache), begin = row * channels;
      std::fill_n(block, buffer.size(), 0.0f);
      for (float* sums = block; row < stop; ++row, sums += channels) {
        for (size_t k = 0; k < shape.rank; ++k) {
          const float mean = expansion.q[k * shape.rows + row] / expansion.ranks;
          AddScaled(mean, expansion.p + k * channels, channels, sums);
        }
      }
      finite &= Finish(expansion, begin, stop * channels, [=](size_t i, size_t lanes) {
        return Load<Floats>(block + (i - begin), lanes);
      });
    }
    return finite;
  }

  // Writes the residual, the momentum and the result, where delta_at(i, lanes) gives D.
  template <typename DeltaAt>
  static bool Finish(const Expansion to, size_t begin, size_t end, DeltaAt delta_at) {
    Ints largest_delta = {}, largest_result = {};
    ForEachVector(begin, end, [&](size_t i, auto lanes) __attribute__((always_inline)) {
      Floats values = delta_at(i, lanes);
      if (to.residual) {
        Store(to.residual + i, Load<Floats>(to.residual + i, lanes) - values, lanes);
        largest_delta = Max(largest_delta, KeyOf(values));
      }
      if (to.momentum.now) {
        const Floats next = to.momentum.decay * Load<Floats>(to.momentum.now + i, lanes) + values;
        Store(to.momentum.next + i, next, lanes);
        values += next;
      }
      values *= to.factor;
      Store(to.result + i, values, lanes);
      largest_result = Max(largest_result, KeyOf(values));
    });
    return Largest(largest_delta) < kTooLargeKey && Largest(largest_result) < kInfinityKey;
  }
};

}  // namespace GRADWIRE_ISA
}  // namespace gradwire
