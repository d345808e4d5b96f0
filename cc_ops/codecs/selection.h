// Finds the elements of largest magnitude in about one pass over a tensor.
// A View is Feedback, or a class that changes what its methods compensate and keep.
#pragma once

#include <algorithm>
#include <cmath>
#include <functional>
#include <vector>

#include "codecs/feedback.h"
#include "kernels/buffer.h"

namespace gradwire {
namespace GRADWIRE_ISA {

// Some elements of a tensor, in index order.
struct Selection {
  size_t size() const { return indices.size(); }
  void Reserve(size_t capacity) {
    indices.Reserve(capacity);
    values.Reserve(capacity);
  }
  void Resize(size_t size) {
    indices.Resize(size);
    values.Resize(size);
  }

  Buffer<uint32_t> indices;
  Buffer<float> values;
};

inline Key LargestKey(const Buffer<float>& values) {
  Ints largest = {};
  ForEachVector(0, values.size(), [&](size_t i, auto lanes) {
    largest = Max(largest, KeyOf(Load<Floats>(values.data() + i, lanes)));
  });
  return Largest(largest);
}

// Exactly k of some values are those above `key` and the first `ties` that equal it.
struct Boundary {
  Key key;
  size_t ties;
};

// A histogram narrows the search to one bin, which is then partly sorted.
// Needs 1 <= k <= values.size(), and no key below `least`.
inline Boundary KthLargest(const Buffer<float>& values, Key least, size_t k) {
  constexpr unsigned kMostBins = 2048;
  const size_t size = values.size();
  const auto span = static_cast<unsigned>(LargestKey(values) - least);
  const size_t wanted_bins = std::min<size_t>(kMostBins, size);
  unsigned shift = 0;
  while ((span >> shift) >= wanted_bins) ++shift;
  const auto bin_of = [=](Key key) { return static_cast<unsigned>(key - least) >> shift; };

  uint32_t counts[kMostBins];
  unsigned bin = span >> shift;
  std::fill_n(counts, bin + 1, 0u);
  for (size_t i = 0; i < size; ++i) ++counts[bin_of(KeyOf(values[i]))];
  for (; counts[bin] < k; --bin) k -= counts[bin];

  Buffer<Key> members(counts[bin] + kLanes);
  Key* const first = members.data();
  Key* last = first;
  ForEachVector(0, size, [&](size_t i, auto lanes) {
    const Ints keys = KeyOf(Load<Floats>(values.data() + i, lanes));
    const Ints is_member =
        ((keys - least) >> shift == static_cast<int32_t>(bin)) & FirstLanes(lanes);
    const LaneSet set = LaneSet::Where(is_member);
    set.Pack(keys, last);
    last += set.size();
  });
  std::nth_element(first, first + k - 1, last, std::greater<Key>());
  const Key key = first[k - 1];
  return {key, static_cast<size_t>(std::count(first, first + k, key))};
}

// Appends the elements of [begin, end) whose key is above `cutoff`; the residual gets the others.
template <typename View>
void FilterPart(const View feedback, Key cutoff, size_t begin, size_t end, Selection* selection) {
  const Ints cutoffs = Ints{} + cutoff;
  for (size_t block = begin; block < end; block += kBlock) {
    const size_t block_end = std::min(end, block + kBlock);
    size_t count = selection->size();
    selection->Reserve(count + block_end - block + kLanes);
    uint32_t* const indices = selection->indices.data();
    float* const values = selection->values.data();
    const Ints lane_numbers = LaneNumbers();
    ForEachVector(block, block_end, [&](size_t i, auto lanes) __attribute__((always_inline)) {
      const Floats compensated = feedback.Compensated(i, lanes);
      const Ints keys = KeyOf(compensated);
      const LaneSet taken = LaneSet::Greater(keys, cutoffs);
      taken.Pack(lane_numbers + static_cast<int32_t>(i), indices + count);
      taken.Pack(compensated, values + count);
      count += taken.size();
      feedback.KeepAllBut(taken, i, compensated, lanes);
    });
    selection->Resize(count);
  }
}

// Selects the elements whose key is above `cutoff`, and leaves the others in the residual.
// With a cut-off below kInfinityKey, any Inf or NaN is among them. `expected` is only a hint.
template <typename View>
Selection SelectAbove(const View& feedback, Key cutoff, size_t expected, const Workers& workers) {
  std::vector<Selection> parts(workers.Parts(feedback.size()));
  workers.Split(feedback.size(), [&](size_t part, size_t begin, size_t end) {
    parts[part].Reserve((part == 0 ? expected : expected / parts.size()) + kBlock + kLanes);
    FilterPart(feedback, cutoff, begin, end, &parts[part]);
  });
  for (size_t part = 1; part < parts.size(); ++part) {
    parts[0].indices.Append(parts[part].indices);
    parts[0].values.Append(parts[part].values);
  }
  return std::move(parts[0]);
}

// Short runs of compensated elements from all over a tensor; none from a small one.
template <typename View>
Buffer<float> Sample(const View feedback) {
  constexpr size_t kRun = 16, kFewestRuns = 4, kMostRuns = 1024, kOneIn = 16;
  const size_t runs = std::min(kMostRuns, feedback.size() / kRun / kOneIn);
  if (runs < kFewestRuns) return {};
  const size_t stretch = feedback.size() / kRun / runs;
  Buffer<float> sample(runs * kRun);
  for (size_t run = 0; run < runs; ++run) {
    // Multiples of the golden ratio keep the runs out of step with a matrix's rows.
    const size_t offset = static_cast<uint32_t>(run * 0x9e3779b9u) * stretch >> 32;
    const size_t start = (run * stretch + offset) * kRun;
    ForEachVector(0, kRun, [&](size_t i, auto lanes) {
      Store(sample.data() + run * kRun + i, feedback.Compensated(start + i, lanes), lanes);
    });
  }
  return sample;
}

// Cuts a selection down to its k largest, and gives the rest back to the residual.
template <typename View>
void KeepLargest(const View feedback, Key least, size_t k, Selection* selection) {
  const size_t size = selection->size();
  if (size <= k) return;
  const Boundary boundary = KthLargest(selection->values, least, k);
  uint32_t* const indices = selection->indices.data();
  float* const values = selection->values.data();
  Selection rejected;
  rejected.Reserve(size - k + 1);
  size_t kept = 0, ties = boundary.ties;
  for (size_t i = 0; i < size; ++i) {
    // Branches would be unpredictable here, so each element is written to both lists.
    const uint32_t index = indices[i];
    const float value = values[i];
    bool keep = KeyOf(value) > boundary.key;
    if (__builtin_expect(KeyOf(value) == boundary.key, 0) && ties > 0) keep = true, --ties;
    indices[kept] = rejected.indices[i - kept] = index;
    values[kept] = rejected.values[i - kept] = value;
    kept += keep;
  }
  selection->Resize(k);
  for (size_t i = 0; i < size - k; ++i) feedback.GiveBack(rejected.indices[i], rejected.values[i]);
}

// Selects exactly the k non-zero elements of largest magnitude, or all if there are fewer. Among
// equal magnitudes the lower index wins. The residual gets the others.
//
// A sample gives a cut-off that a little more than k elements should pass. If too few do, the pass
// is repeated with a lower one, so the sample affects the time taken but never the result.
template <typename View>
Selection SelectLargest(const View& feedback, size_t k, const Workers& workers) {
  const Buffer<float> sample = Sample(feedback);
  const double share = static_cast<double>(sample.size()) / static_cast<double>(feedback.size());
  const double expected = static_cast<double>(k) * share;
  for (auto place = static_cast<size_t>(1.1 * expected + 4 * std::sqrt(expected) + 4);;
       place *= 4) {
    Key cutoff = 0;
    size_t survivors = feedback.size();
    if (place < sample.size()) {
      cutoff = std::max(0, std::min(kInfinityKey, KthLargest(sample, 0, place).key) - 1);
      survivors = static_cast<size_t>(1.25 * static_cast<double>(place) / share);
    }
    Selection selection = SelectAbove(feedback, cutoff, survivors, workers);
    if (selection.size() < k && cutoff > 0) continue;
    KeepLargest(feedback, cutoff, k, &selection);
    return selection;
  }
}

}  // namespace GRADWIRE_ISA
}  // namespace gradwire
