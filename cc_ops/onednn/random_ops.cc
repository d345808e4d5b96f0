// TensorFlow's uniform random numbers, on which dropout rests, drawn on all lanes of a vector.
#include <immintrin.h>

#include "onednn/shortcut.h"
#include "tensorflow/core/lib/random/random_distributions.h"
#include "tensorflow/core/util/guarded_philox_random.h"

namespace gradwire {
namespace {

using tf::uint32;
using tf::random::PhiloxRandom;

// Of Philox's counters, each of which gives four numbers.
constexpr Index kCounters = 12;

// Philox4x32-10 (Salmon et al., 2011), with a word in the lower half of each lane of 64 bits. The
// counters must differ in their lowest word alone.
__attribute__((target("avx2"))) void DrawBlocks(const PhiloxRandom& start, float* to,
                                                Index blocks) {
  constexpr int kVectors = kCounters / 4;
  for (Index block = 0; block < blocks; ++block, to += 4 * kCounters) {
    __m256i words[kVectors][4];
    for (int v = 0; v < kVectors; ++v) {
      for (int word = 0; word < 4; ++word)
        words[v][word] = _mm256_set1_epi64x(start.counter()[word]);
      words[v][0] += __m256i{0, 2, 1, 3} + (block * kCounters + 4 * v);
    }
#pragma GCC unroll 10
    for (uint32 round = 0; round < 10; ++round) {
      const Index low_key = start.key()[0] + round * 0x9E3779B9,
                  high_key = start.key()[1] + round * 0xBB67AE85;
      for (auto& w : words) {
        const __m256i first = _mm256_mul_epu32(w[0], _mm256_set1_epi64x(0xD2511F53));
        const __m256i second = _mm256_mul_epu32(w[2], _mm256_set1_epi64x(0xCD9E8D57));
        w[0] = _mm256_srli_epi64(second, 32) ^ (w[1] ^ low_key);
        w[2] = _mm256_srli_epi64(first, 32) ^ (w[3] ^ high_key);
        w[1] = second, w[3] = first;
      }
    }
    for (int v = 0; v < kVectors; ++v) {
      const __m256i* w = words[v];
      const __m256i early = _mm256_blend_epi32(w[0], _mm256_slli_epi64(w[1], 32), 0xAA);
      const __m256i late = _mm256_blend_epi32(w[2], _mm256_slli_epi64(w[3], 32), 0xAA);
      const __m256i in_order[] = {_mm256_unpacklo_epi64(early, late),
                                  _mm256_unpackhi_epi64(early, late)};
      for (int half = 0; half < 2; ++half) {
        // As `Uint32ToFloat`: 23 bits under the exponent of 1, less 1.
        const __m256i bits =
            (in_order[half] & _mm256_set1_epi32(0x7FFFFF)) | _mm256_set1_epi32(127 << 23);
        _mm256_storeu_ps(to + 16 * v + 8 * half, _mm256_castsi256_ps(bits) - 1);
      }
    }
  }
}

void Draw(tf::OpKernelContext* context, const tf::TensorShape& shape, const PhiloxRandom& start) {
  float* to = Output(context, 0, shape);
  const Index size = shape.num_elements(), block = 4 * kCounters;
  Share(context, (size + block - 1) / block, 2 * block, [&](Index begin, Index end) {
    PhiloxRandom generator = start;
    generator.Skip(static_cast<tf::uint64>(begin * kCounters));
    const Index before_carry = (UINT32_MAX - generator.counter()[0]) / kCounters;
    const Index whole = std::min(std::min(end, size / block) - begin, before_carry);
    DrawBlocks(generator, to + begin * block, whole);
    generator.Skip(static_cast<tf::uint64>(whole * kCounters));
    PhiloxRandom::ResultType four;
    for (Index at = (begin + whole) * block; at < std::min(size, end * block); ++at) {
      if (at % 4 == 0) four = generator();
      to[at] = tf::random::Uint32ToFloat(four[static_cast<int>(at % 4)]);
    }
  });
}

bool ReadShape(const tf::Tensor& sides, tf::TensorShape* shape) {
  if (sides.dims() != 1 || !HasAvx2()) return false;
  const Index count = sides.NumElements();
  using tf::TensorShapeUtils;
  return (sides.dtype() == tf::DT_INT64
              ? TensorShapeUtils::MakeShape(DataOf<Index>(sides), count, shape)
              : TensorShapeUtils::MakeShape(DataOf<tf::int32>(sides), count, shape))
      .ok();
}

class UniformOp : public ShortcutOp {
 public:
  explicit UniformOp(tf::OpKernelConstruction* context) : ShortcutOp(context) {
    OP_REQUIRES_OK(context, generator_.Init(context));
  }

 protected:
  bool TakeShortcut(tf::OpKernelContext* context) override {
    tf::TensorShape shape;
    if (!ReadShape(context->input(0), &shape)) return false;
    // The stock kernel moves on by as much.
    Draw(context, shape, generator_.ReserveRandomOutputs(shape.num_elements(), 256));
    return true;
  }

 private:
  tf::GuardedPhiloxRandom generator_;
};

class StatelessUniformOp : public ShortcutOp {
  using ShortcutOp::ShortcutOp;

  bool TakeShortcut(tf::OpKernelContext* context) override {
    tf::TensorShape shape;
    const tf::Tensor& seeds = context->input(1);
    if (!ReadShape(context->input(0), &shape) || seeds.shape() != tf::TensorShape{2}) return false;
    PhiloxRandom::ResultType counter;
    for (int word = 0; word < 4; ++word) {
      const bool is_wide = seeds.dtype() == tf::DT_INT64;
      const Index seed =
          is_wide ? DataOf<Index>(seeds)[word / 2] : DataOf<tf::int32>(seeds)[word / 2];
      counter[word] = static_cast<uint32>(static_cast<tf::uint64>(seed) >> (word % 2 * 32));
    }
    // TensorFlow mixes the seeds by one draw under this key.
    PhiloxRandom::Key key;
    key[0] = 0x3ec8f720, key[1] = 0x02461e29;
    counter = PhiloxRandom(counter, key)();
    for (int word = 0; word < 2; ++word) key[word] = std::exchange(counter[word], 0);
    Draw(context, shape, PhiloxRandom(counter, key));
    return true;
  }
};

GRADWIRE_OFFER("RandomUniform", kFloat32Label, UniformOp);
GRADWIRE_OFFER("StatelessRandomUniform", kFloat32Label, StatelessUniformOp);

}  // namespace
}  // namespace gradwire
