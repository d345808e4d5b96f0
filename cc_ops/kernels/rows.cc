#include "kernels/rows.h"

#include <algorithm>
#include <cmath>
#include <iterator>
#include <numeric>
#include <stdexcept>
#include <utility>

#include "kernels/bucket.h"

namespace gradwire {
namespace {

using Ids = std::vector<uint32_t>;

// A table's part of a payload starts with kLayouts * (the count of listed rows) + its layout.
enum Layout : size_t { kCoded, kWhole, kCodedWithBand, kOverflow, kLayouts };

constexpr size_t kMostVarintBytes = 5;

// The sweep visits this many elements a step, or as many as were touched if those are more. It
// costs about a millisecond, and a table that is no larger is compressed exactly as if dense.
constexpr size_t kBandElements = 1 << 19;

// Up to one touched row in so many waits, to make room for rows that have waited longer.
constexpr size_t kRowsPerWaitingRow = 16;

struct Band {
  size_t begin = 0;
  size_t end = 0;

  bool Has(size_t id) const { return id >= begin && id < end; }
};

struct Entry {
  uint32_t id;
  const float* values;
};

// Adds up the entries of each row in the order given, which a radix sort keeps.
Rows Merge(std::vector<Entry> entries, const Table& table) {
  constexpr size_t kDigitBits = 11, kDigits = 1 << kDigitBits;
  std::vector<Entry> sorted(entries.size());
  for (size_t shift = 0; table.rows > size_t{1} << shift; shift += kDigitBits) {
    std::vector<size_t> starts(kDigits + 1);
    for (const Entry& entry : entries) ++starts[(entry.id >> shift) % kDigits + 1];
    std::partial_sum(starts.begin(), starts.end(), starts.begin());
    for (const Entry& entry : entries) sorted[starts[(entry.id >> shift) % kDigits]++] = entry;
    entries.swap(sorted);
  }
  Rows rows;
  for (const Entry& entry : entries) {
    if (rows.ids.empty() || rows.ids.back() != entry.id) rows.ids.push_back(entry.id);
  }
  const size_t width = table.width;
  rows.values.Resize(rows.ids.size() * width);
  size_t filled = 0;
  for (const Entry& entry : entries) {
    if (filled == 0 || rows.ids[filled - 1] != entry.id) {
      std::copy_n(entry.values, width, rows.values.data() + filled++ * width);
    } else {
      float* const sums = rows.values.data() + (filled - 1) * width;
      for (size_t i = 0; i < width; ++i) sums[i] += entry.values[i];
    }
  }
  return rows;
}

Ids Union(const Ids& some, const Ids& others) {
  Ids all;
  std::set_union(some.begin(), some.end(), others.begin(), others.end(), std::back_inserter(all));
  return all;
}

Ids IdsOf(Band band) {
  Ids ids(band.end - band.begin);
  std::iota(ids.begin(), ids.end(), static_cast<uint32_t>(band.begin));
  return ids;
}

// Null stands for zeros.
const float* Peek(const CarriedRows& state, const Table& table) {
  return state.slot ? state.slot->Peek(table.rows * table.width) : nullptr;
}

// Empty if the state is not kept.
Buffer<float> Gather(const CarriedRows& state, const Table& table, const Ids& ids) {
  const size_t width = table.width;
  Buffer<float> values(state.slot ? ids.size() * width : 0);
  const float* const all = Peek(state, table);
  if (!all) std::fill_n(values.data(), values.size(), 0.0f);
  for (size_t i = 0; all && i < ids.size(); ++i) {
    std::copy_n(all + ids[i] * width, width, values.data() + i * width);
  }
  return values;
}

void Stage(const CarriedRows& state, const Table& table, const Ids& ids, Buffer<float> values,
           int64_t run) {
  if (state.slot) state.slot->StageRows(table.rows * table.width, ids, std::move(values), run);
}

void WriteIds(Layout layout, const Ids& ids, Writer* payload) {
  payload->PutVarint(kLayouts * ids.size() + layout);
  size_t next = 0;
  for (const uint32_t id : ids) {
    payload->PutVarint(id - next);
    next = id + size_t{1};
  }
}

Ids ReadIds(size_t count, const Table& table, Reader* payload) {
  Ids ids;
  for (size_t next = 0; ids.size() < count; ++next) {
    if (next == table.rows) throw DamagedPayload("a row is beyond its table");
    next += payload->GetVarint(table.rows - 1 - next);
    ids.push_back(static_cast<uint32_t>(next));
  }
  return ids;
}

}  // namespace

// Writes one table's part of a payload, and stages its state. Methods return false for an overflow.
class RowBucket::Encoder {
 public:
  Encoder(const RowBucket& bucket, const Table& table, const RowSource& source,
          const Workers& workers)
      : bucket_(bucket), table_(table), source_(source), workers_(workers), touched_(Touched()) {}

  bool AppendTo(Buffer<uint8_t>* payload) {
    if (touched_.values.size() == 0) {
      return Append(payload, 0, 0, [](Writer* writer) {
        WriteIds(kCoded, {}, writer);
        return true;
      });
    }
    const size_t whole_bytes = touched_.values.size() * table_.value_bytes;
    size_t budget = source_.plain_bytes;
    if (bucket_.kind_ == CodecKind::kShare) {
      const size_t size = std::min(table_.rows * table_.width, kMaxElements);
      const size_t share = bucket_.CodecFor(table_, table_.rows, false)->ExpectedBytes(size);
      budget = std::min(budget, share);
      if (whole_bytes <= share) return AppendWhole(budget, payload);
    }
    const size_t start = payload->size();
    size_t coded_bytes = 0;
    const bool finite = AppendCoded(payload, &coded_bytes);
    if (!finite || coded_bytes <= whole_bytes || bucket_.kind_ == CodecKind::kVote) return finite;
    payload->Resize(start);
    return AppendWhole(budget, payload);
  }

  // After AppendTo, if that was true.
  void StageState() {
    Stage(source_.residual, table_, visited_, std::move(residual_), source_.run);
    Stage(source_.momentum, table_, visited_, std::move(momentum_), source_.run);
    if (!source_.sweep || visited_.empty()) return;
    // Rounded down, since no row may be passed over.
    const size_t row = next_sweep_ % table_.rows;
    float place = static_cast<float>(row);
    if (static_cast<size_t>(place) > row) place = std::nextafter(place, 0.0f);
    *source_.sweep->Stage(1, source_.run) = place;
  }

 private:
  Rows Touched() const {
    std::vector<Entry> entries;
    for (size_t i = 0; i < source_.count; ++i) {
      const int64_t id = source_.ids[i];
      if (id < 0 || static_cast<size_t>(id) >= table_.rows) {
        throw std::invalid_argument("a gradient has row " + std::to_string(id) +
                                    " of a table with " + std::to_string(table_.rows) + " rows");
      }
      entries.push_back({static_cast<uint32_t>(id), source_.values + i * table_.width});
    }
    return Merge(std::move(entries), table_);
  }

  template <typename Write>
  static bool Append(Buffer<uint8_t>* payload, size_t ids, size_t most_bytes, Write write) {
    const size_t start = payload->size(), room = (ids + 3) * kMostVarintBytes + most_bytes;
    payload->Resize(start + room);
    Writer writer(payload->data() + start, room);
    const bool finite = write(&writer);
    payload->Resize(start + writer.size());
    return finite;
  }

  // The rows that the sweep visits in this step.
  Band NextBand() const {
    if (!source_.sweep) return {};
    const size_t length = std::max(kBandElements / table_.width, touched_.ids.size());
    // A change in the number of ranks leaves the mean of their places.
    const float place = *source_.sweep->Current(1);
    const size_t begin = place > 0 && place < 4e9f ? static_cast<size_t>(place) % table_.rows : 0;
    return {begin, std::min(table_.rows, begin + length)};
  }

  // Loads the state of the rows, and returns their gradient.
  Buffer<float> Visit(Ids ids) {
    visited_ = std::move(ids);
    residual_ = Gather(source_.residual, table_, visited_);
    momentum_ = Gather(source_.momentum, table_, visited_);
    const size_t width = table_.width;
    Buffer<float> gradient(visited_.size() * width);
    for (size_t i = 0, next = 0; i < visited_.size(); ++i) {
      if (next < touched_.ids.size() && touched_.ids[next] == visited_[i]) {
        std::copy_n(&touched_.values[next++ * width], width, &gradient[i * width]);
      } else {
        std::fill_n(&gradient[i * width], width, 0.0f);
      }
    }
    return gradient;
  }

  // The touched rows and the sweep's band go through the codec as one tensor.
  bool AppendCoded(Buffer<uint8_t>* payload, size_t* coded_bytes) {
    Band band = NextBand();
    if (source_.sweep && table_.rows * table_.width <= kBandElements) band = {0, table_.rows};
    next_sweep_ = band.end;
    Ids listed;
    std::copy_if(touched_.ids.begin(), touched_.ids.end(), std::back_inserter(listed),
                 [&](uint32_t id) { return !band.Has(id); });
    const Buffer<float> gradient = Visit(Union(listed, IdsOf(band)));
    const size_t size = gradient.size();
    Buffer<float> residual(residual_.size()), momentum(momentum_.size());
    const auto carry = [](const CarriedRows& state, const float* now, float* next) {
      return state.slot ? Carried{now, next, state.decay} : Carried{};
    };
    const Source block{gradient.data(),
                       size,
                       source_.gamma,
                       carry(source_.residual, residual_.data(), residual.data()),
                       carry(source_.momentum, momentum_.data(), momentum.data()),
                       source_.stream};
    const auto codec = bucket_.CodecFor(table_, visited_.size(), false);
    const bool finite = Append(payload, listed.size(), codec->MaxBytes(size), [&](Writer* writer) {
      WriteIds(source_.sweep ? kCodedWithBand : kCoded, listed, writer);
      const size_t start = writer->size();
      if (source_.sweep) {
        writer->PutVarint(band.begin);
        writer->PutVarint(band.end - band.begin);
      }
      const bool is_written = codec->Encode(block, workers_, writer);
      *coded_bytes = writer->size() - start;
      return is_written;
    });
    residual_ = std::move(residual);
    momentum_ = std::move(momentum);
    return finite;
  }

  // Up to `most` rows of the band that are not touched, and have something left to send.
  Ids Waiting(size_t most) {
    const Band band = NextBand();
    const float* const residual = Peek(source_.residual, table_);
    Ids waiting;
    next_sweep_ = residual ? band.begin : band.end;
    for (; next_sweep_ < band.end && waiting.size() < most; ++next_sweep_) {
      if (LargestMagnitude(residual + next_sweep_ * table_.width, table_.width) != 0 &&
          !std::binary_search(touched_.ids.begin(), touched_.ids.end(), next_sweep_)) {
        waiting.push_back(static_cast<uint32_t>(next_sweep_));
      }
    }
    return waiting;
  }

  // Sends rows uncompressed: as many as were touched, or more if they fit into `budget` bytes.
  bool AppendWhole(size_t budget, Buffer<uint8_t>* payload) {
    const size_t width = table_.width, touched = touched_.ids.size();
    const size_t room = std::max(touched, budget / (width * table_.value_bytes + kMostVarintBytes));
    const Ids waiting = Waiting(room - touched + 1 + (touched - 1) / kRowsPerWaitingRow);
    // Which touched rows give way changes from step to step.
    Ids sent = touched_.ids;
    const size_t giving_way = std::max(room, touched + waiting.size()) - room;
    const auto first = static_cast<ptrdiff_t>(next_sweep_ % (touched - giving_way + 1));
    sent.erase(sent.begin() + first, sent.begin() + first + static_cast<ptrdiff_t>(giving_way));
    sent = Union(sent, waiting);

    Buffer<float> values = Visit(Union(touched_.ids, waiting));
    Compensate(&values);
    if (!AreFinite(values.data(), values.size())) return false;
    std::vector<size_t> places;
    for (size_t i = 0; i < visited_.size(); ++i) {
      const size_t count = places.size();
      if (count == sent.size() || sent[count] != visited_[i]) {
        std::copy_n(&values[i * width], width, &residual_[i * width]);
        continue;
      }
      if (count < i) std::copy_n(&values[i * width], width, &values[count * width]);
      places.push_back(i);
    }

    const size_t size = sent.size() * width;
    Buffer<float> rounding(source_.residual.slot ? size : 0);
    const Carried kept{nullptr, source_.residual.slot ? rounding.data() : nullptr};
    const auto cast = bucket_.CodecFor(table_, sent.size(), true);
    const bool finite = Append(payload, sent.size(), cast->MaxBytes(size), [&](Writer* writer) {
      WriteIds(kWhole, sent, writer);
      return cast->Encode({values.data(), size, 1, kept, {}}, workers_, writer);
    });
    for (size_t i = 0; i < places.size(); ++i) {
      if (kept.next) std::copy_n(&rounding[i * width], width, &residual_[places[i] * width]);
      if (source_.momentum.slot) std::fill_n(&momentum_[places[i] * width], width, 0.0f);
    }
    return finite;
  }

  // What the codecs do as they read: DGC's momentum, and then the residual.
  void Compensate(Buffer<float>* gradient) {
    float* const values = gradient->data();
    const float gamma = source_.gamma, beta = source_.residual.decay;
    const float decay = source_.momentum.decay;
    for (size_t i = 0; i < gradient->size(); ++i) values[i] *= gamma;
    for (size_t i = 0; i < momentum_.size(); ++i) {
      values[i] = momentum_[i] = decay * momentum_[i] + values[i];
    }
    for (size_t i = 0; i < residual_.size(); ++i) values[i] += beta * residual_[i];
  }

  const RowBucket& bucket_;
  const Table& table_;
  const RowSource& source_;
  const Workers& workers_;
  const Rows touched_;
  // The rows whose state changes, and that state.
  Ids visited_;
  Buffer<float> residual_;
  Buffer<float> momentum_;
  size_t next_sweep_ = 0;
};

RowBucket::RowBucket(CodecFactory* make_codec, std::string codec, CodecParams params,
                     CodecKind kind, std::vector<Table> tables)
    : make_codec_(make_codec),
      codec_(std::move(codec)),
      params_(std::move(params)),
      kind_(kind),
      tables_(std::move(tables)) {
  make_codec_(codec_, params_);  // Checks the parameters, before a share is scaled to a block.
  std::vector<size_t> sizes;
  for (const Table& table : tables_) {
    if (table.rows > kMaxElements || table.width > kMaxElements) {
      throw std::invalid_argument("a table has " + std::to_string(table.rows) + " rows of " +
                                  std::to_string(table.width) + "; the limit of each is " +
                                  std::to_string(kMaxElements));
    }
    sizes.insert(sizes.end(), {table.rows, table.width, table.value_bytes});
  }
  // One byte, so that even a single row travels in about as many bytes as it has.
  signature_ = static_cast<uint8_t>(SignatureOf(codec_, params_, sizes) % 251);
}

std::unique_ptr<Codec> RowBucket::CodecFor(const Table& table, size_t block_rows,
                                           bool is_whole) const {
  if (is_whole) return make_codec_(table.value_bytes == 2 ? "fp16" : "none", {});
  CodecParams params = params_;
  if (kind_ == CodecKind::kShare) {
    const double blocks = static_cast<double>(table.rows) / static_cast<double>(block_rows);
    params[0] = std::min(1.0, params[0] * blocks);
  }
  return make_codec_(codec_, params);
}

Buffer<uint8_t> RowBucket::Encode(const std::vector<RowSource>& sources,
                                  const Workers& workers) const {
  Buffer<uint8_t> payload(1);
  payload[0] = signature_;
  for (size_t i = 0; i < tables_.size(); ++i) {
    if (sources[i].count * tables_[i].width > kMaxElements / 4) {
      throw std::invalid_argument("the rows of one gradient exceed the limit of 2 GiB");
    }
    Encoder encoder(*this, tables_[i], sources[i], workers);
    if (!encoder.AppendTo(&payload)) {
      payload.Resize(2);
      payload[1] = kOverflow;
      break;
    }
    encoder.StageState();
  }
  return payload;
}

bool RowBucket::Read(const Table& table, uint64_t stream, const Workers& workers, Reader* bytes,
                     Rows* rows) const {
  const size_t header = bytes->GetVarint(kLayouts * table.rows + kOverflow);
  const size_t layout = header % kLayouts, width = table.width;
  if (layout == kOverflow) return false;
  rows->ids = ReadIds(header / kLayouts, table, bytes);
  if (layout == kCodedWithBand) {
    const size_t begin = bytes->GetVarint(table.rows);
    rows->ids = Union(rows->ids, IdsOf({begin, begin + bytes->GetVarint(table.rows - begin)}));
  }
  const size_t size = rows->ids.size() * width;
  if (size > kMaxElements) throw DamagedPayload("it has too many rows");
  rows->values.Resize(size);
  if (size == 0) return true;
  std::vector<Reader> payloads{*bytes};
  const auto codec = CodecFor(table, rows->ids.size(), layout == kWhole);
  if (!codec->Decode(&payloads, workers, {rows->values.data(), size, 1, 1, stream})) return false;
  *bytes = payloads[0];
  if (layout == kWhole || kind_ != CodecKind::kShare) return true;

  // An optimizer's sparse rule acts on every row that it is given, so those not chosen must go.
  size_t kept = 0;
  for (size_t i = 0; i < rows->ids.size(); ++i) {
    const float* const row = &rows->values[i * width];
    if (LargestMagnitude(row, width) == 0) continue;
    if (kept < i) std::copy_n(row, width, &rows->values[kept * width]);
    rows->ids[kept++] = rows->ids[i];
  }
  rows->ids.resize(kept);
  // A copy, so that the memory for many ranks' bands is not held at once.
  Buffer<float> chosen(kept * width);
  std::copy_n(rows->values.data(), chosen.size(), chosen.data());
  rows->values = std::move(chosen);
  return true;
}

bool RowBucket::Decode(Reader bytes, size_t count, const Workers& workers,
                       const std::vector<RowTarget>& targets, std::vector<Rows>* results) const {
  std::vector<Rows> parts(count * tables_.size());
  std::vector<std::vector<Entry>> entries(tables_.size());
  for (size_t rank = 0; rank < count; ++rank) {
    if (bytes.Get<uint8_t>() != signature_) throw OtherSignature(rank);
    for (size_t i = 0; i < tables_.size(); ++i) {
      Rows& part = parts[rank * tables_.size() + i];
      if (!Read(tables_[i], targets[i].stream, workers, &bytes, &part)) return false;
      for (size_t row = 0; row < part.ids.size(); ++row) {
        entries[i].push_back({part.ids[row], part.values.data() + row * tables_[i].width});
      }
    }
  }
  if (bytes.left() > 0) throw DamagedPayload("bytes follow the last rank's part");

  for (size_t i = 0; i < tables_.size(); ++i) {
    const RowTarget target = targets[i];
    Rows sum = Merge(std::move(entries[i]), tables_[i]);
    float* const values = sum.values.data();
    const size_t size = sum.values.size();
    for (size_t j = 0; kind_ == CodecKind::kVote && j < size; ++j) {
      values[j] = std::max(-1.0f, std::min(1.0f, values[j]));
    }
    for (size_t j = 0; j < size; ++j) values[j] /= target.divisor;
    Buffer<float> momentum = Gather(target.momentum, tables_[i], sum.ids);
    for (size_t j = 0; j < momentum.size(); ++j) {
      momentum[j] = target.momentum.decay * momentum[j] + values[j];
      values[j] += momentum[j];
    }
    Stage(target.momentum, tables_[i], sum.ids, std::move(momentum), target.run);
    for (size_t j = 0; j < size; ++j) values[j] *= target.factor;
    if (!AreFinite(values, size)) return false;
    results->push_back(std::move(sum));
  }
  return true;
}

}  // namespace gradwire
