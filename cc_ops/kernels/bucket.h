// Packs several tensors into the payload of one collective, and unpacks those of all ranks.
//
// A gathered payload is an 8-byte header and then each tensor's bytes:
//   uint32  signature of the format version, codec, parameters and tensor sizes
//   uint32  length of the tensors' bytes, or 0xffffffff, with nothing after it, for an overflow
// A summed payload is the tensors' bytes alone, since the collective adds them up as floats.
// There an overflow is sent as NaNs.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "kernels/codec.h"

namespace gradwire {

enum class Transport { kGathered, kSummed };

// A hash of what all ranks must agree on, and the error for a rank that does not.
uint32_t SignatureOf(const std::string& codec, const CodecParams& params,
                     const std::vector<size_t>& sizes);
DamagedPayload OtherSignature(size_t rank);

class Bucket {
 public:
  // Throws std::invalid_argument for a codec, parameter or size that cannot be used.
  Bucket(CodecFactory* make_codec, const std::string& codec, const CodecParams& params,
         Transport transport, const std::vector<size_t>& sizes);

  size_t max_bytes() const { return max_bytes_; }

  // `payload` has room for max_bytes(). Returns how many were written.
  size_t Encode(const std::vector<Source>& sources, const Workers& workers, uint8_t* payload) const;

  // Writes the gathered payload that says so. Returns its length.
  size_t EncodeOverflow(uint8_t* payload) const;

  static bool IsOverflow(const uint8_t* gathered_payload);

  // Takes one gathered payload, header and all, off the front. Throws DamagedPayload.
  static Reader TakeOne(Reader* payloads);

  // `bytes` holds `count` payloads, one after the other. Returns false, and leaves the targets
  // unspecified, if any rank overflowed or the result does. Throws DamagedPayload.
  bool Decode(Reader bytes, size_t count, const Workers& workers,
              const std::vector<Target>& targets) const;

 private:
  // Returns false if a rank overflowed.
  bool SplitByRank(Reader bytes, size_t count, std::vector<Reader>* payloads) const;

  std::unique_ptr<Codec> codec_;
  Transport transport_;
  uint32_t signature_;
  size_t max_bytes_;
};

}  // namespace gradwire
