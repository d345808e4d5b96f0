// Steps of embedding gradients through RowBucket, and a fuzz of its decoder.
#include "kernels/rows.h"

#include <algorithm>

#include "support.h"

namespace gradwire {
namespace {

struct Setting {
  const char* codec;
  CodecParams params;
  CodecKind kind;
  bool has_momentum;
};

struct Rank {
  Slot residual{"residual"}, momentum{"momentum"}, sweep{"sweep"};
};

void Fuzz(const RowBucket& bucket, const Bytes& payloads, size_t ranks, Random* random) {
  for (int round = 0; round < 20; ++round) {
    Bytes damaged(payloads.begin(), payloads.end() - static_cast<ptrdiff_t>(round % 4 == 0));
    // The ids and counts are at the front.
    const size_t reach = round % 2 ? damaged.size() : std::min<size_t>(damaged.size(), 12);
    damaged[random->Below(reach)] = static_cast<uint8_t>(random->Next());
    std::vector<Rows> results;
    try {
      bucket.Decode({damaged.data(), damaged.size()}, ranks, Threads(1), {{}}, &results);
    } catch (const DamagedPayload&) {
    }
  }
}

void CheckSteps(const Setting& setting, const Table& table, CodecFactory* make, Random* random) {
  const RowBucket bucket(make, setting.codec, setting.params, setting.kind, {table});
  Rank ranks[2];
  for (int64_t step = 0; step < 6; ++step) {
    const Input input = step == 3 ? Input::kNan : step % 2 ? Input::kSparse : Input::kPlain;
    Bytes payloads;
    for (Rank& rank : ranks) {
      std::vector<int64_t> ids(random->Below(step % 3 ? 4 : 200) + (step == 3));
      for (int64_t& id : ids) id = static_cast<int64_t>(random->Below(table.rows));
      const Values values = Generate(input, ids.size() * table.width, random);
      const size_t plain_bytes = values.size() * table.value_bytes + 4 * ids.size();
      const RowSource source{ids.data(),
                             values.data(),
                             ids.size(),
                             plain_bytes,
                             1,
                             {&rank.residual, 1},
                             {setting.has_momentum ? &rank.momentum : nullptr, 0.5f},
                             setting.kind == CodecKind::kShare ? &rank.sweep : nullptr,
                             0,
                             step};
      const Buffer<uint8_t> payload = bucket.Encode({source}, Threads(2));
      Require(payload.size() <= plain_bytes + 2, "a payload is no larger than the rows");
      payloads.insert(payloads.end(), payload.data(), payload.data() + payload.size());
    }
    std::vector<Rows> results;
    const bool finite =
        bucket.Decode({payloads.data(), payloads.size()}, 2, Threads(2), {{}}, &results);
    Require(finite == IsFinite(input), "just the steps with a NaN overflow");
    for (Rank& rank : ranks) {
      for (Slot* slot : {&rank.residual, &rank.momentum, &rank.sweep}) slot->Settle(finite);
    }
    Fuzz(bucket, payloads, 2, random);
  }
}

}  // namespace

size_t CheckRows(const InstructionSet& set) {
  const std::vector<Setting> settings = {
      {"none", {}, CodecKind::kPlain, false},
      {"sketch", {64}, CodecKind::kPlain, false},
      {"threshold", {0}, CodecKind::kPlain, false},
      {"signum", {}, CodecKind::kVote, true},
      {"topk", {0.001}, CodecKind::kShare, false},
      {"topk", {0.05}, CodecKind::kShare, true},
      {"randomk", {0.01}, CodecKind::kShare, false},
      {"adaq", {0.01}, CodecKind::kShare, false},
      {"topk+qsgd", {0.01, 7}, CodecKind::kShare, false},
  };
  const std::vector<Table> tables = {{1, 1, 4}, {70, 1, 2}, {300, 7, 4}, {5000, 130, 2}};
  Random random;
  for (const Setting& setting : settings) {
    for (const Table& table : tables) {
      Describe(std::string(setting.codec) + " on " + std::to_string(table.rows) + " rows");
      CheckSteps(setting, table, set.make_codec, &random);
    }
  }
  return settings.size() * tables.size();
}

}  // namespace gradwire
