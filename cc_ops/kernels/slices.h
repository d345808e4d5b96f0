// The two rounds of the alltoall communicator, in which each rank reduces its own slices.
//
// A tensor is cut into as many slices as there are ranks, or fewer if those would be tiny. The
// first belongs to the rank that the caller names, and the next ones to the ranks after that.
// Every payload is a gathered one (bucket.h) of one owner's slices, in the order of their tensors.
#pragma once

#include <algorithm>
#include <cmath>
#include <string>
#include <vector>

#include "kernels/bucket.h"
#include "kernels/buffer.h"
#include "kernels/mixing.h"

namespace gradwire {

// In a shorter slice, a codec's counts and scales would outweigh its values.
constexpr size_t kShortestSlice = 1024;

class Slices {
 public:
  // `first_owners` has an entry for each tensor. Throws as Bucket does.
  Slices(CodecFactory* make_codec, const std::string& codec, const CodecParams& params,
         const std::vector<size_t>& sizes, const std::vector<size_t>& first_owners, size_t ranks)
      : is_half_(codec == "fp16"), owned_(ranks) {
    for (size_t tensor = 0; tensor < sizes.size(); ++tensor) {
      const size_t size = sizes[tensor];
      const size_t count = std::min(ranks, std::max<size_t>(1, size / kShortestSlice));
      for (size_t number = 0; number < count; ++number) {
        const size_t begin = size * number / count, end = size * (number + 1) / count;
        owned_[(first_owners[tensor] + number) % ranks].push_back(
            {tensor, number, begin, end - begin});
      }
    }
    for (const std::vector<Slice>& slices : owned_) {
      std::vector<size_t> lengths;
      for (const Slice& slice : slices) lengths.push_back(slice.size);
      buckets_.emplace_back(make_codec, codec, params, Transport::kGathered, lengths);
    }
  }

  size_t max_bytes(size_t owner) const { return buckets_[owner].max_bytes() + is_half_; }

  // The first round: this rank's part of another's slices. Returns the bytes written.
  size_t EncodeFor(size_t owner, const std::vector<Source>& tensors, const Workers& workers,
                   uint8_t* payload) const {
    return buckets_[owner].Encode(SourcesOf(owner, tensors), workers, payload);
  }

  // The second: adds what the other ranks have sent to the owner's own, uncompressed part, and
  // compresses the sum. What that leaves out is the owner's next residual there. A sum that is
  // too large for fp16 is divided by a power of two, whose exponent follows that codec's payload.
  // Throws DamagedPayload.
  size_t Reduce(size_t owner, const std::vector<Source>& tensors, Reader received,
                const Workers& workers, uint8_t* payload) const {
    size_t length = EncodeSums(owner, tensors, received, 0, workers, payload);
    if (!is_half_) return length;
    int exponent = 0;
    if (Bucket::IsOverflow(payload)) {
      while (size_t{1} << exponent < owned_.size()) ++exponent;
      length = EncodeSums(owner, tensors, received, exponent, workers, payload);
    }
    payload[length] = static_cast<uint8_t>(exponent);
    return length + 1;
  }

  // Takes every owner's second payload, in rank order. Returns as Bucket::Decode does.
  bool Decode(Reader gathered, const Workers& workers, const std::vector<Target>& tensors) const {
    for (size_t owner = 0; owner < owned_.size(); ++owner) {
      const Reader payload = Bucket::TakeOne(&gathered);
      const int exponent = is_half_ ? gathered.Get<uint8_t>() : 0;
      std::vector<Target> targets;
      for (const Slice& slice : owned_[owner]) {
        const Target& whole = tensors[slice.tensor];
        targets.push_back({whole.values + slice.begin, slice.size, whole.divisor,
                           std::ldexp(whole.factor, exponent),
                           StreamOf(whole.stream, slice.number)});
      }
      if (!buckets_[owner].Decode(payload, 1, workers, targets)) return false;
    }
    if (gathered.left() > 0) throw DamagedPayload("bytes follow the last rank's part");
    return true;
  }

 private:
  struct Slice {
    size_t tensor, number, begin, size;
  };

  // Sums the slices and divides them by 2^exponent. Returns the bytes written.
  size_t EncodeSums(size_t owner, const std::vector<Source>& tensors, Reader received, int exponent,
                    const Workers& workers, uint8_t* payload) const {
    const Bucket& bucket = buckets_[owner];
    std::vector<Source> sources = SourcesOf(owner, tensors);
    const size_t others = owned_.size() - 1;
    if (others == 0) return bucket.Encode(sources, workers, payload);

    std::vector<Buffer<float>> sums;
    std::vector<Target> targets;
    for (const Source& source : sources) {
      sums.emplace_back(source.size);
      targets.push_back({sums.back().data(), source.size, 1, 1, source.stream});
    }
    if (!bucket.Decode(received, others, workers, targets)) return bucket.EncodeOverflow(payload);
    // The others' sum joins the residual and not the gradient, which a momentum would amplify.
    for (size_t i = 0; i < sources.size(); ++i) {
      Carried& residual = sources[i].residual;
      float* const sum = sums[i].data();
      if (const float* const kept = residual.now) {
        const float decay = residual.decay;
        for (size_t at = 0, size = sources[i].size; at < size; ++at) sum[at] += decay * kept[at];
      }
      residual = {sum, residual.next, std::ldexp(1.0f, -exponent)};
      sources[i].gamma *= residual.decay;
    }
    const size_t length = bucket.Encode(sources, workers, payload);
    for (const Source& source : sources) {
      if (exponent == 0 || !source.residual.next || Bucket::IsOverflow(payload)) continue;
      for (size_t at = 0; at < source.size; ++at) source.residual.next[at] /= source.residual.decay;
    }
    return length;
  }

  std::vector<Source> SourcesOf(size_t owner, const std::vector<Source>& tensors) const {
    std::vector<Source> sources;
    for (const Slice& slice : owned_[owner]) {
      const Source& whole = tensors[slice.tensor];
      sources.push_back({whole.gradient + slice.begin, slice.size, whole.gamma,
                         From(whole.residual, slice.begin), From(whole.momentum, slice.begin),
                         StreamOf(whole.stream, slice.number)});
    }
    return sources;
  }

  static Carried From(Carried whole, size_t begin) {
    return {whole.now ? whole.now + begin : nullptr, whole.next ? whole.next + begin : nullptr,
            whole.decay};
  }

  static uint64_t StreamOf(uint64_t tensor_stream, size_t slice) {
    return slice == 0 ? tensor_stream : Mix(tensor_stream + slice);
  }

  bool is_half_;
  std::vector<std::vector<Slice>> owned_;
  std::vector<Bucket> buckets_;
};

}  // namespace gradwire
