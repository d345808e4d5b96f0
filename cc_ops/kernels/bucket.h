// Packs several tensors into the payload of one collective, and unpacks those of all ranks.
//
// A gathered payload is an 8-byte header and then each tensor's bytes:
//   uint32  signature of the format version, codec, parameters and tensor sizes
//   uint32  length of the tensors' bytes, or 0xffffffff, with nothing after it, for an overflow
// A summed payload is the tensors' bytes alone, since the collective adds them up as floats.
// There an overflow is sent as NaNs.
#pragma once

#include <cstring>
#include <memory>
#include <stdexcept>
#include <string>
#include <vector>

#include "kernels/codec.h"

namespace gradwire {

constexpr uint32_t kFormatVersion = 1;

enum class Transport { kGathered, kSummed };

// FNV-1a, from `hash` on.
template <typename Sequence>
uint32_t Hashed(uint32_t hash, const Sequence& items) {
  const auto* bytes = reinterpret_cast<const uint8_t*>(items.data());
  for (size_t i = 0; i < items.size() * sizeof(items[0]); ++i) hash = (hash ^ bytes[i]) * 16777619u;
  return hash;
}

// A hash of what all ranks must agree on.
inline uint32_t SignatureOf(const std::string& codec, const CodecParams& params,
                            const std::vector<size_t>& sizes) {
  const uint32_t start = 2166136261u ^ kFormatVersion;
  return Hashed(Hashed(Hashed(start, codec), params), sizes);
}

inline DamagedPayload OtherSignature(size_t rank) {
  return DamagedPayload("the part from rank " + std::to_string(rank) +
                        " has another signature. Do all ranks use the same compressor, "
                        "parameters and tensor shapes?");
}

class Bucket {
 public:
  // Throws std::invalid_argument for a codec, parameter or size that cannot be used.
  Bucket(CodecFactory* make_codec, const std::string& codec, const CodecParams& params,
         Transport transport, const std::vector<size_t>& sizes)
      : codec_(make_codec(codec, params)),
        transport_(transport),
        signature_(SignatureOf(codec, params, sizes)),
        max_bytes_(transport == Transport::kGathered ? kHeaderBytes : 0) {
    for (const size_t size : sizes) {
      if (size > kMaxElements) {
        throw std::invalid_argument("a tensor has " + std::to_string(size) +
                                    " elements; the limit is " + std::to_string(kMaxElements));
      }
      if (size > 0) max_bytes_ += codec_->MaxBytes(size);
    }
  }

  size_t max_bytes() const { return max_bytes_; }

  // `payload` has room for max_bytes(). Returns how many were written.
  size_t Encode(const std::vector<Source>& sources, const Workers& workers,
                uint8_t* payload) const {
    Writer writer(payload, max_bytes_);
    uint8_t* header = transport_ == Transport::kGathered ? writer.Take(kHeaderBytes) : nullptr;
    bool finite = true;
    for (const Source& source : sources) {
      if (finite && source.size > 0) finite = codec_->Encode(source, workers, &writer);
    }
    if (transport_ == Transport::kSummed) {
      if (!finite) std::memset(payload, kNanByte, max_bytes_);
      return max_bytes_;
    }
    if (!finite) return EncodeOverflow(payload);
    const size_t length = writer.size() - kHeaderBytes;
    if (length >= kOverflow) throw std::invalid_argument("a payload exceeds the limit of 4 GiB");
    StoreUnaligned(header, signature_);
    StoreUnaligned(header + sizeof signature_, static_cast<uint32_t>(length));
    return writer.size();
  }

  // Writes the gathered payload that says so. Returns its length.
  size_t EncodeOverflow(uint8_t* payload) const {
    StoreUnaligned(payload, signature_);
    StoreUnaligned(payload + sizeof signature_, kOverflow);
    return kHeaderBytes;
  }

  static bool IsOverflow(const uint8_t* gathered_payload) {
    return LoadUnaligned<uint32_t>(gathered_payload + sizeof(uint32_t)) == kOverflow;
  }

  // Takes one gathered payload, header and all, off the front. Throws DamagedPayload.
  static Reader TakeOne(Reader* payloads) {
    const uint8_t* const header = payloads->Take(kHeaderBytes);
    const uint32_t stated = LoadUnaligned<uint32_t>(header + sizeof(uint32_t));
    const size_t length = stated == kOverflow ? 0 : stated;
    payloads->Take(length);
    return {header, kHeaderBytes + length};
  }

  // `bytes` holds `count` payloads, one after the other. Returns false, and leaves the targets
  // unspecified, if any rank overflowed or the result does. Throws DamagedPayload.
  bool Decode(Reader bytes, size_t count, const Workers& workers,
              const std::vector<Target>& targets) const {
    std::vector<Reader> payloads;
    if (transport_ == Transport::kSummed) {
      payloads.push_back(bytes);
    } else if (!SplitByRank(bytes, count, &payloads)) {
      return false;
    }
    for (const Target& target : targets) {
      if (target.size > 0 && !codec_->Decode(&payloads, workers, target)) return false;
    }
    for (const Reader& payload : payloads) {
      if (payload.left() > 0) throw DamagedPayload("bytes follow the last tensor");
    }
    return true;
  }

 private:
  static constexpr size_t kHeaderBytes = 8;
  static constexpr uint32_t kOverflow = 0xffffffff;

  // Returns false if a rank overflowed.
  bool SplitByRank(Reader bytes, size_t count, std::vector<Reader>* payloads) const {
    bool finite = true;
    for (size_t rank = 0; rank < count; ++rank) {
      if (bytes.Get<uint32_t>() != signature_) throw OtherSignature(rank);
      const uint32_t length = bytes.Get<uint32_t>();
      if (length == kOverflow) {
        finite = false;
      } else {
        payloads->emplace_back(bytes.Take(length), length);
      }
    }
    if (bytes.left() > 0) throw DamagedPayload("bytes follow the last rank's part");
    return finite;
  }

  std::unique_ptr<Codec> codec_;
  Transport transport_;
  uint32_t signature_;
  size_t max_bytes_;
};

}  // namespace gradwire
