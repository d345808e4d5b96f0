// Round trips through a codec, and a fuzz of its decoder.
#include <algorithm>
#include <cmath>
#include <map>

#include "kernels/bucket.h"
#include "kernels/slices.h"
#include "support.h"

namespace gradwire {
namespace {

enum class Momentum { kNever, kSometimes, kAlways };

struct Settings {
  // The first is also used for the large tensors.
  std::vector<CodecParams> params;
  Momentum momentum = Momentum::kNever;
};

const Settings& SettingsOf(const std::string& codec) {
  const std::vector<CodecParams> none = {{}}, ratios = {{0.01}, {1e-9}, {0.3}, {1}};
  static const std::map<std::string, Settings> kSettings = {
      {"adapsparse", {ratios}},
      {"adaq", {ratios}},
      {"efsignsgd", {none}},
      {"fp16", {none}},
      {"inceptionn", {{{1e-3}, {1e-30}, {2e-10}, {1e30}}}},
      {"natural", {none}},
      {"none", {none}},
      {"onebit", {none}},
      {"qsgd", {{{127}, {1}, {5}, {128}, {32767}}}},
      {"randomk", {ratios}},
      {"signsgd", {none}},
      {"signum", {none, Momentum::kAlways}},
      {"sketch", {{{64}, {2}, {5}, {100}, {256}, {257}, {4096}}}},
      {"terngrad", {none}},
      {"threshold", {{{0.5}, {0}, {0.01}, {1e38}}}},
      {"topk", {ratios, Momentum::kSometimes}},
      {"u8bit", {none}},
      {"adapsparse+natural", {{{0.01}, {1}}}},
      {"randomk+u8bit", {{{0.01}, {1}}}},
      {"threshold+sketch", {{{0.5, 8}, {0, 300}}}},
      {"topk+efsignsgd", {ratios, Momentum::kSometimes}},
      {"topk+fp16", {{{0.01}}}},
      {"topk+qsgd", {{{0.01, 127}, {0.3, 5}, {0.3, 1000}}}},
      {"topk+terngrad", {ratios}},
  };
  Require(kSettings.count(codec) == 1, "the driver has settings for this codec");
  return kSettings.at(codec);
}

struct Case {
  std::string codec;
  CodecParams params;
  Input input;
  size_t size;
  // One for each rank.
  std::vector<Values> gradients;
  // Empty if not kept.
  Values residual, momentum;
  uint64_t stream;
};

Case MakeCase(const std::string& codec, const CodecParams& params, Input input, size_t size,
              Random* random) {
  Case made{codec, params, input, size, {}, {}, {}, random->Next()};
  const size_t ranks = 1 + random->Below(size == kLargeSize ? 2 : 3);
  for (size_t rank = 0; rank < ranks; ++rank) {
    made.gradients.push_back(Generate(input, size, random));
  }
  const Input earlier = IsFinite(input) && random->Below(2) ? input : Input::kZero;
  const Momentum momentum = SettingsOf(codec).momentum;
  if (momentum == Momentum::kAlways || (momentum == Momentum::kSometimes && random->Below(2))) {
    made.momentum = Generate(earlier, size, random);
  }
  if (random->Below(3)) made.residual = Generate(earlier, size, random);
  Describe(codec + (params.empty() ? "" : " " + std::to_string(params[0])) + ", input " +
           std::to_string(static_cast<int>(input)) + ", " + std::to_string(size) + " elements, " +
           std::to_string(ranks) + " ranks" + (made.residual.empty() ? "" : ", residual") +
           (made.momentum.empty() ? "" : ", momentum"));
  return made;
}

// One rank's encoder input, with the buffers of its next state.
struct Sender {
  Sender(const Case& c, size_t rank) : residual(c.residual.size()), momentum(c.momentum.size()) {
    source = {c.gradients[rank].data(), c.size, 1, {}, {}, c.stream};
    if (!residual.empty()) source.residual = {c.residual.data(), residual.data(), 1};
    if (!momentum.empty()) source.momentum = {c.momentum.data(), momentum.data(), 0.9f};
  }

  Values residual, momentum;
  Source source;
};

Bytes Prefix(const Bytes& bytes, size_t size) { return {bytes.data(), bytes.data() + size}; }

// Returns whether the result is finite, and `left` how many bytes were not read.
bool Decode(const Codec& codec, const Case& c, const std::vector<Bytes>& payloads,
            const Workers& workers, Values* result, size_t* left) {
  std::vector<Reader> readers;
  for (const Bytes& payload : payloads) readers.emplace_back(payload.data(), payload.size());
  const float ranks = static_cast<float>(payloads.size());
  const bool finite = codec.Decode(&readers, workers, {result->data(), c.size, ranks, 1, c.stream});
  *left = 0;
  for (const Reader& reader : readers) *left += reader.left();
  const auto is_finite = [](float value) { return std::isfinite(value); };
  Require(!finite || std::all_of(result->begin(), result->end(), is_finite),
          "a result that is called finite is written in full, and finite");
  return finite;
}

// Returns all that the codec wrote. `payloads` is left empty if a rank overflowed.
Bytes RoundTrip(const Codec& codec, const Case& c, const Workers& workers,
                std::vector<Bytes>* payloads) {
  Bytes record;
  payloads->clear();
  for (size_t rank = 0; rank < c.gradients.size(); ++rank) {
    Sender sender(c, rank);
    Bytes room(codec.MaxBytes(c.size));
    Writer writer(room.data(), room.size());
    if (!codec.Encode(sender.source, workers, &writer)) {
      Require(!IsFinite(c.input) || c.input == Input::kHuge || c.input == Input::kAnyScale,
              "moderate values can be sent");
      payloads->clear();
      return record;
    }
    Require(IsFinite(c.input), "an Inf or NaN is noticed");
    payloads->push_back(Prefix(room, writer.size()));
    record.insert(record.end(), payloads->back().begin(), payloads->back().end());
    Record(sender.residual, &record);
    Record(sender.momentum, &record);
  }
  Values result(c.size, NAN);
  size_t left = 0;
  if (Decode(codec, c, *payloads, workers, &result, &left)) {
    Require(left == 0, "the decoder reads all that the encoder wrote");
    Record(result, &record);
  }
  return record;
}

Bytes Damage(Bytes bytes, Random* random) {
  const size_t size = bytes.size(), kind = size == 0 ? 1 : random->Below(6);
  if (kind == 0) return Prefix(bytes, random->Below(2) ? size - 1 : random->Below(size));
  if (kind == 1) bytes.resize(size + 1 + random->Below(40), static_cast<uint8_t>(random->Next()));
  for (size_t edits = random->Below(3) + (kind > 1); edits > 0; --edits) {
    // Counts and scales come first, so the start gets half of the edits.
    const size_t reach = random->Below(2) ? bytes.size() : std::min<size_t>(bytes.size(), 16);
    const size_t at = random->Below(reach);
    const size_t run = std::min(bytes.size() - at, size_t{1} << random->Below(12));
    if (kind <= 3) bytes[at] = static_cast<uint8_t>(bytes[at] ^ 1 << random->Below(8));
    if (kind == 4) std::fill_n(&bytes[at], run, random->Below(2) ? kNanByte : 0);
    if (kind == 5) {
      std::generate_n(&bytes[at], run, [&] { return static_cast<uint8_t>(random->Next()); });
    }
  }
  return Prefix(bytes, bytes.size());
}

void FuzzDecoder(const Codec& codec, const Case& c, const std::vector<Bytes>& payloads,
                 const Workers& workers, size_t rounds, Random* random) {
  for (size_t round = 0; round < rounds && !payloads.empty(); ++round) {
    std::vector<Bytes> damaged = payloads;
    Bytes& victim = damaged[random->Below(damaged.size())];
    victim = Damage(victim, random);
    Values result(c.size, NAN);
    size_t left = 0;
    try {
      Decode(codec, c, damaged, workers, &result, &left);
    } catch (const DamagedPayload&) {
    }
  }
}

// The framing around the codec: headers, several tensors, and an empty one among them.
void FuzzBucket(const InstructionSet& set, const Case& c, Transport transport, Random* random) {
  const Bucket bucket(set.make_codec, c.codec, c.params, transport, {c.size, 0, c.size});
  const size_t ranks = transport == Transport::kGathered ? c.gradients.size() : 1;
  Bytes joined;
  for (size_t rank = 0; rank < ranks; ++rank) {
    Sender first(c, rank), second(c, rank);
    Bytes room(bucket.max_bytes());
    const size_t size = bucket.Encode({first.source, {}, second.source}, Workers(), room.data());
    joined.insert(joined.end(), room.data(), room.data() + size);
  }
  Values first(c.size), second(c.size);
  const auto decode = [&](const Bytes& bytes) {
    return bucket.Decode({bytes.data(), bytes.size()}, ranks, Workers(),
                         {{first.data(), c.size, 1, 1, c.stream},
                          {nullptr, 0, 1, 1, 0},
                          {second.data(), c.size, 1, 1, c.stream}});
  };
  const bool finite = decode(Prefix(joined, joined.size()));
  Require(IsFinite(c.input) || !finite, "an overflow reaches the decoder");
  for (int round = 0; round < 4; ++round) {
    const Bytes damaged = Damage(joined, random);
    try {
      const bool accepted = decode(damaged);
      Require(!accepted || damaged.size() == joined.size(), "a change of length is noticed");
    } catch (const DamagedPayload&) {
    }
  }
}

// Both rounds of the alltoall communicator, whose slices start at any address.
void FuzzSlices(const InstructionSet& set, const Case& c, Random* random) {
  const size_t ranks = c.gradients.size();
  const Slices slices(set.make_codec, c.codec, c.params, {0, c.size}, {0, random->Below(3)}, ranks);
  const auto append = [](const Bytes& room, size_t size, Bytes* joined) {
    joined->insert(joined->end(), room.data(), room.data() + size);
  };
  Bytes gathered;
  for (size_t owner = 0; owner < ranks; ++owner) {
    Bytes received, room(slices.max_bytes(owner));
    for (size_t rank = 0; rank < ranks; ++rank) {
      if (rank == owner) continue;
      Sender sender(c, rank);
      append(room, slices.EncodeFor(owner, {{}, sender.source}, Workers(), room.data()), &received);
    }
    Sender own(c, owner);
    const Reader reader(received.data(), received.size());
    append(room, slices.Reduce(owner, {{}, own.source}, reader, Workers(), room.data()), &gathered);
  }
  Values result(c.size, NAN);
  const auto decode = [&](const Bytes& bytes) {
    return slices.Decode({bytes.data(), bytes.size()}, Workers(),
                         {{nullptr, 0, 1, 1, 0}, {result.data(), c.size, 1, 1, c.stream}});
  };
  const bool finite = decode(Prefix(gathered, gathered.size()));
  Require(IsFinite(c.input) || !finite, "an overflow passes through its slice's owner");
  const auto is_finite = [](float value) { return std::isfinite(value); };
  Require(!finite || std::all_of(result.begin(), result.end(), is_finite), "no slice is left out");
  try {
    decode(Damage(gathered, random));
  } catch (const DamagedPayload&) {
  }
}

void Check(const Case& c, const std::vector<InstructionSet>& sets, Random* random) {
  const bool is_summable = c.codec == "none" || c.codec == "fp16" || c.codec == "randomk";
  Bytes expected;
  for (size_t i = 0; i < sets.size(); ++i) {
    const auto codec = sets[i].make_codec(c.codec, c.params);
    const Threads workers(3 - i);
    std::vector<Bytes> payloads;
    const Bytes record = RoundTrip(*codec, c, workers, &payloads);
    if (i == 0) expected = record;
    Require(record == expected, "all instruction sets and thread counts give the same bits");
    FuzzDecoder(*codec, c, payloads, workers, c.size == kLargeSize ? 3 : 12, random);
  }
  const InstructionSet& set = sets[random->Below(sets.size())];
  if (c.size != kLargeSize) FuzzSlices(set, c, random);
  if (c.size > kBlock) return;
  FuzzBucket(set, c, Transport::kGathered, random);
  if (is_summable) FuzzBucket(set, c, Transport::kSummed, random);
}

}  // namespace

size_t CheckCodec(const std::string& name, const std::vector<InstructionSet>& sets) {
  Describe(name);
  const std::vector<CodecParams>& all_params = SettingsOf(name).params;
  Random random;
  size_t cases = 0;
  const auto check = [&](const CodecParams& params, Input input, size_t size) {
    Check(MakeCase(name, params, input, size, &random), sets, &random);
    ++cases;
  };
  for (const CodecParams& params : all_params) {
    for (size_t kind = 0; kind < kInputKinds; ++kind) {
      for (const size_t size : {1u, 2u, 7u, 31u, 32u, 33u, 257u, 2047u, 2048u, 2049u}) {
        check(params, static_cast<Input>(kind), size);
      }
    }
    check(params, Input::kPlain, kLargeSize);
    check(params, Input::kSparse, kStripe + 1);
  }
  for (const Input input : {Input::kEqual, Input::kAnyScale, Input::kNan}) {
    check(all_params[0], input, kLargeSize);
  }
  return cases;
}

}  // namespace gradwire
