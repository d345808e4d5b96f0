// The two rounds of the alltoall communicator, in which each rank reduces its own slices.
//
// A tensor is cut into as many slices as there are ranks, or fewer if those would be tiny. The
// first belongs to the rank that the caller names, and the next ones to the ranks after that.
// Every payload is a gathered one (bucket.h) of one owner's slices, in the order of their tensors.
#pragma once

#include <string>
#include <vector>

#include "kernels/bucket.h"

namespace gradwire {

// In a shorter slice, a codec's counts and scales would outweigh its values.
constexpr size_t kShortestSlice = 1024;

class Slices {
 public:
  // `first_owners` has an entry for each tensor. Throws as Bucket does.
  Slices(CodecFactory* make_codec, const std::string& codec, const CodecParams& params,
         const std::vector<size_t>& sizes, const std::vector<size_t>& first_owners, size_t ranks);

  size_t max_bytes(size_t owner) const { return buckets_[owner].max_bytes() + is_half_; }

  // The first round: this rank's part of another's slices. Returns the bytes written.
  size_t EncodeFor(size_t owner, const std::vector<Source>& tensors, const Workers& workers,
                   uint8_t* payload) const;

  // The second: adds what the other ranks have sent to the owner's own, uncompressed part, and
  // compresses the sum. What that leaves out is the owner's next residual there. A sum that is
  // too large for fp16 is divided by a power of two, whose exponent follows that codec's payload.
  // Throws DamagedPayload.
  size_t Reduce(size_t owner, const std::vector<Source>& tensors, Reader received,
                const Workers& workers, uint8_t* payload) const;

  // Takes every owner's second payload, in rank order. Returns as Bucket::Decode does.
  bool Decode(Reader gathered, const Workers& workers, const std::vector<Target>& tensors) const;

 private:
  struct Slice {
    size_t tensor, number, begin, size;
  };

  // Sums the slices and divides them by 2^exponent. Returns the bytes written.
  size_t EncodeSums(size_t owner, const std::vector<Source>& tensors, Reader received, int exponent,
                    const Workers& workers, uint8_t* payload) const;

  std::vector<Source> SourcesOf(size_t owner, const std::vector<Source>& tensors) const;

  bool is_half_;
  std::vector<std::vector<Slice>> owned_;
  std::vector<Bucket> buckets_;
};

}  // namespace gradwire
