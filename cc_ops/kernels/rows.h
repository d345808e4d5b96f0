// Packs the gradients of embedding tables into one gathered payload, at a cost that follows the
// rows that a step has touched. docs/compression.md has the rule, and docs/payloads.md the bytes.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "kernels/buffer.h"
#include "kernels/codec.h"
#include "kernels/state.h"

namespace gradwire {

struct Table {
  size_t rows;
  size_t width;
  // 2 if rows that travel whole do so as float16, and otherwise 4.
  size_t value_bytes;
};

// Row numbers in ascending order, each once, and a row of values for each.
struct Rows {
  std::vector<uint32_t> ids;
  Buffer<float> values;
};

// State with the shape of a table. A row's part decays only in the steps that visit the row.
struct CarriedRows {
  Slot* slot = nullptr;
  float decay = 1;
};

// One table's gradient as TensorFlow gives it: in any order, with repeats. The rest is as in
// Source.
struct RowSource {
  const int64_t* ids = nullptr;
  const float* values = nullptr;
  size_t count = 0;
  // What these would take as they are. Rows from earlier steps are only added within that.
  size_t plain_bytes = 0;
  float gamma = 1;
  CarriedRows residual;
  CarriedRows momentum;
  // The row at which the search for unsent residuals goes on. Null if none are looked for.
  Slot* sweep = nullptr;
  uint64_t stream = 0;
  // Identifies the session run, for staging.
  int64_t run = 0;
};

// The result is (sum over ranks, in rank order) / divisor * factor.
struct RowTarget {
  float divisor = 1;
  float factor = 1;
  uint64_t stream = 0;
  // PowerSGD's: m = decay * m + D, and D + m takes the place of the mean D.
  CarriedRows momentum;
  int64_t run = 0;
};

enum class CodecKind {
  // Codes the touched rows as one tensor.
  kPlain,
  // Its first parameter is the share of the table that it may send.
  kShare,
  // The result is the sign of the sum.
  kVote,
};

// The caller holds the mutex of every slot that it passes.
class RowBucket {
 public:
  // Throws std::invalid_argument for a codec, parameter or size that cannot be used.
  RowBucket(CodecFactory* make_codec, std::string codec, CodecParams params, CodecKind kind,
            std::vector<Table> tables);

  // Stages the slots' next values. Throws std::invalid_argument for a row outside its table.
  Buffer<uint8_t> Encode(const std::vector<RowSource>& sources, const Workers& workers) const;

  // `bytes` holds `count` payloads, one after the other. Returns false, and leaves the results
  // unspecified, if any rank overflowed or a result does. Throws DamagedPayload.
  bool Decode(Reader bytes, size_t count, const Workers& workers,
              const std::vector<RowTarget>& targets, std::vector<Rows>* results) const;

 private:
  class Encoder;

  // The codec for a block of the table's rows; or, if `is_whole`, the one that only casts them.
  std::unique_ptr<Codec> CodecFor(const Table& table, size_t block_rows, bool is_whole) const;

  // One rank's rows of one table. Returns false for an overflow.
  bool Read(const Table& table, uint64_t stream, const Workers& workers, Reader* bytes,
            Rows* rows) const;

  CodecFactory* make_codec_;
  std::string codec_;
  CodecParams params_;
  CodecKind kind_;
  std::vector<Table> tables_;
  uint8_t signature_;
};

}  // namespace gradwire
