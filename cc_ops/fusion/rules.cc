#include "fusion/rules.h"

#include <algorithm>
#include <unordered_map>

#include "absl/strings/match.h"

namespace gradwire {
namespace fusion {
namespace {

constexpr float kInfinity = __builtin_inff();

Dims IntegersOf(const tf::Tensor& tensor) {
  const Index count = tensor.NumElements();
  if (tensor.dtype() == tf::DT_INT64) return {DataOf<Index>(tensor), DataOf<Index>(tensor) + count};
  return {DataOf<tf::int32>(tensor), DataOf<tf::int32>(tensor) + count};
}

Dims VectorAt(const Use& use, size_t input) {
  Expect(use[input].dims.size() == 1);
  return use.Integers(input);
}

size_t AxisOf(Index axis, size_t rank) {
  const auto axes = static_cast<Index>(rank);
  Expect(-axes <= axis && axis < axes);
  return static_cast<size_t>(axis < 0 ? axis + axes : axis);
}

size_t AxisAt(const Use& use, size_t input, size_t rank) {
  Expect(use[input].dims.empty());
  return AxisOf(use.Integers(input)[0], rank);
}

void ExpectOneShape(const Use& use, size_t first = 0) {
  for (size_t at = first; at < use.inputs.size(); ++at) Expect(use[at].dims == use[first].dims);
}

Dims WithoutMarked(const Dims& dims, const Dims& marks) {
  Dims left;
  for (size_t axis = 0; axis < dims.size(); ++axis) {
    if (!marks[axis]) left.push_back(dims[axis]);
  }
  return left;
}

Array Identity(const Use& use) { return use[0]; }

Array Reshape(const Use& use) {
  Dims dims = VectorAt(use, 1);
  const auto open = std::find(dims.begin(), dims.end(), -1);
  if (open != dims.end()) {
    *open = 1;
    const Index others = Product(dims);
    Expect(others > 0);
    *open = Product(use[0].dims) / others;
  }
  return use.arrays.Reshape(use[0], dims);
}

Array ExpandDims(const Use& use) {
  Dims dims = use[0].dims;
  Expect(Product(use[1].dims) == 1);
  dims.insert(dims.begin() + AxisOf(use.Integers(1)[0], dims.size() + 1), 1);
  return use.arrays.Reshape(use[0], dims);
}

Array Squeeze(const Use& use) {
  const Dims& dims = use[0].dims;
  const auto axes = AttributeOf<std::vector<Index>>(use.node, "squeeze_dims");
  Dims marks(dims.size());
  for (size_t axis = 0; axis < dims.size(); ++axis) marks[axis] = axes.empty() && dims[axis] == 1;
  for (Index axis : axes) {
    marks[AxisOf(axis, dims.size())] = true;
    Expect(dims[AxisOf(axis, dims.size())] == 1);
  }
  return use.arrays.Reshape(use[0], WithoutMarked(dims, marks));
}

Array Fill(const Use& use) {
  Expect(use[1].dims.empty());
  return use.arrays.Apply("Snapshot", use.arrays.Broadcast(use[1], VectorAt(use, 0)));
}

template <int kValue>
Array FillLike(const Use& use) {
  return use.arrays.Broadcast(use.arrays.Constant(kValue), use[0].dims);
}

Array BroadcastTo(const Use& use) {
  const Array result = use.arrays.Broadcast(use[0], VectorAt(use, 1));
  return result.dims == use[0].dims ? result : use.arrays.Apply("Snapshot", result);
}

// A broadcast along a new axis before each of the old ones.
Array Tiled(const Use& use) {
  const Dims multiples = VectorAt(use, 1);
  Expect(multiples.size() == use[0].dims.size());
  Dims small, large, dims;
  for (size_t axis = 0; axis < multiples.size(); ++axis) {
    const Index side = use[0].dims[axis];
    small.insert(small.end(), {1, side});
    large.insert(large.end(), {multiples[axis], side});
    dims.push_back(Product({multiples[axis], side}));
  }
  Arrays& arrays = use.arrays;
  return arrays.Reshape(arrays.Broadcast(arrays.Reshape(use[0], small), large), dims);
}

Array Cast(const Use& use) {
  if (AttributeOf<tf::DataType>(use.node, "DstT") == tf::DT_FLOAT) return use[0];
  return use.arrays.Apply("NotEqual", use[0], use.arrays.Constant(0));
}

// Grappler makes these of chains.
Array Composition(const Use& use) {
  Array result = use[0];
  for (const auto& op : AttributeOf<Names>(use.node, "op_names"))
    result = use.arrays.Apply(op, result);
  return result;
}

Array AddN(const Use& use) {
  ExpectOneShape(use);
  Array sum = use[0];
  for (size_t at = 1; at < use.inputs.size(); ++at) sum = use.arrays.Apply("Add", sum, use[at]);
  return sum;
}

Array BiasAdd(const Use& use) {
  Expect(use[0].dims.size() >= 2 && use[1].dims == Dims{use[0].dims.back()});
  return use.arrays.Apply("Add", use[0], use[1]);
}

Array BiasAddGrad(const Use& use) {
  Expect(use[0].dims.size() >= 2);
  Dims kept(use[0].dims.size(), 1);
  kept.back() = use[0].dims.back();
  return use.arrays.Reshape(use.arrays.Reduce(Sum, 0, use[0], kept), {kept.back()});
}

// The condition is a scalar, or has an element for each row or for each element.
Array SelectV1(const Use& use) {
  ExpectOneShape(use, 1);
  const Dims& dims = use[1].dims;
  Dims chosen = use[0].dims;
  Expect(chosen.empty() || chosen == dims || (!dims.empty() && chosen == Dims{dims[0]}));
  chosen.resize(dims.size(), 1);
  return use.arrays.Select(use.arrays.Reshape(use[0], chosen), use[1], use[2]);
}

Array SelectV2(const Use& use) { return use.arrays.Select(use[0], use[1], use[2]); }

Array Alpha(const Use& use) { return use.arrays.Constant(AttributeOf<float>(use.node, "alpha")); }

Array LeakyRelu(const Use& use) { return use.arrays.Apply("LeakyRelu", use[0], Alpha(use)); }

Array LeakyReluGrad(const Use& use) {
  Arrays& arrays = use.arrays;
  const Array is_positive = arrays.Apply("Greater", use[1], arrays.Constant(0));
  return arrays.Select(is_positive, use[0], arrays.Apply("Mul", use[0], Alpha(use)));
}

Array SoftplusGrad(const Use& use) {
  Arrays& arrays = use.arrays;
  const Array power = arrays.Apply("Exp", arrays.Apply("Neg", use[1]));
  return arrays.Apply("Div", use[0], arrays.Apply("Add", power, arrays.Constant(1)));
}

Array Reduction(const Use& use) {
  const std::string& op = use.node.op();
  Dims kept = use[0].dims, marks(kept.size());
  for (Index axis : use.Integers(1)) marks[AxisOf(axis, kept.size())] = true;
  Index count = 1;
  for (size_t axis = 0; axis < kept.size(); ++axis) {
    if (marks[axis]) count *= std::exchange(kept[axis], 1);
  }
  Arrays& arrays = use.arrays;
  Array result = op == "Max"   ? arrays.Reduce(Max, -kInfinity, use[0], kept)
                 : op == "Min" ? arrays.Reduce(Min, kInfinity, use[0], kept)
                               : arrays.Reduce(Sum, 0, use[0], kept);
  if (op == "Mean")
    result = arrays.Apply("Div", result, arrays.Constant(static_cast<float>(count)));
  const bool keeps_axes = AttributeOf<bool>(use.node, "keep_dims");
  return keeps_axes ? result : arrays.Reshape(result, WithoutMarked(kept, marks));
}

Array L2Loss(const Use& use) {
  Arrays& arrays = use.arrays;
  const Array sum =
      arrays.Reduce(Sum, 0, arrays.Apply("Square", use[0]), Dims(use[0].dims.size(), 1));
  return arrays.Apply("Mul", arrays.Reshape(sum, {}), arrays.Constant(0.5));
}

Array Softmax(const Use& use) {
  Arrays& arrays = use.arrays;
  Expect(!use[0].dims.empty());
  Dims kept = use[0].dims;
  kept.back() = 1;
  const Array shifted = arrays.Apply("Sub", use[0], arrays.Reduce(Max, -kInfinity, use[0], kept));
  const Array powers = arrays.Apply("Exp", shifted), sums = arrays.Reduce(Sum, 0, powers, kept);
  if (use.node.op() == "LogSoftmax") return arrays.Apply("Sub", shifted, arrays.Apply("Log", sums));
  return arrays.Apply("Mul", powers, arrays.Apply("Reciprocal", sums));
}

Array Slice(const Use& use) {
  const Dims starts = VectorAt(use, 1), lengths = VectorAt(use, 2);
  Array part = use[0];
  Expect(starts.size() == part.dims.size() && lengths.size() == part.dims.size());
  for (size_t axis = 0; axis < starts.size(); ++axis) {
    Expect(starts[axis] >= 0);
    const Index length = lengths[axis] == -1 ? part.dims[axis] - starts[axis] : lengths[axis];
    part = use.arrays.Cut(part, axis, starts[axis], length);
  }
  return part;
}

Array Concat(const Use& use) {
  const size_t parts = use.inputs.size() - 1, axis = AxisAt(use, parts, use[0].dims.size());
  Array joined = use[0];
  for (size_t at = 1; at < parts; ++at) joined = use.arrays.Join(joined, use[at], axis);
  return joined;
}

Terms Split(const Use& use) {
  const bool is_even = use.node.op() == "Split";
  const Array& whole = use[is_even ? 1 : 0];
  const size_t axis = AxisAt(use, is_even ? 0 : 2, whole.dims.size());
  const auto parts = AttributeOf<Index>(use.node, "num_split");
  Dims lengths =
      is_even ? Dims(static_cast<size_t>(parts), whole.dims[axis] / parts) : VectorAt(use, 1);
  Expect(lengths.size() == static_cast<size_t>(parts));
  const auto open = std::find(lengths.begin(), lengths.end(), -1);
  if (open != lengths.end()) {
    *open = whole.dims[axis] - std::accumulate(lengths.begin(), lengths.end(), Index{1});
  }
  Terms results;
  Index start = 0;
  for (Index length : lengths) {
    const Array part = use.arrays.Cut(whole, axis, start, length);
    const bool is_all = parts > 1 && part.dims == whole.dims;
    results.push_back(is_all ? use.arrays.Apply("Snapshot", part) : part);
    start += length;
  }
  Expect(start == whole.dims[axis]);
  return results;
}

// Where two neighbouring runs of axes begin, meet and end, if the order only exchanges those.
Dims SwappedRuns(const Dims& order) {
  Dims expected(order.size());
  std::iota(expected.begin(), expected.end(), 0);
  const Index begin =
      std::mismatch(order.begin(), order.end(), expected.begin()).first - order.begin();
  const Index end =
      order.rend() - std::mismatch(order.rbegin(), order.rend(), expected.rbegin()).first;
  if (begin >= end) return {};
  const Index middle = order[static_cast<size_t>(begin)];
  if (middle <= begin || middle >= end) return {};
  std::rotate(expected.begin() + begin, expected.begin() + middle, expected.begin() + end);
  return expected == order ? Dims{begin, middle, end} : Dims{};
}

Array Transpose(const Use& use) {
  const Dims order = VectorAt(use, 1), runs = SwappedRuns(order);
  Expect(order.size() == use[0].dims.size() && !runs.empty());
  const auto axis = [&](size_t at) { return static_cast<size_t>(runs[at]); };
  return use.arrays.Swap(use[0], axis(0), axis(1), axis(2));
}

using Rule = Array(const Use&);

Rule* RuleOf(const std::string& op) {
  static const auto* rules = new std::unordered_map<std::string, Rule*>{
      {"AddN", AddN},
      {"BiasAdd", BiasAdd},
      {"BiasAddGrad", BiasAddGrad},
      {"BroadcastTo", BroadcastTo},
      {"Cast", Cast},
      {"ConcatV2", Concat},
      {"ExpandDims", ExpandDims},
      {"Fill", Fill},
      {"Identity", Identity},
      {"L2Loss", L2Loss},
      {"LeakyRelu", LeakyRelu},
      {"LeakyReluGrad", LeakyReluGrad},
      {"LogSoftmax", Softmax},
      {"Max", Reduction},
      {"Mean", Reduction},
      {"Min", Reduction},
      {"OnesLike", FillLike<1>},
      {"Reshape", Reshape},
      {"Select", SelectV1},
      {"SelectV2", SelectV2},
      {"Slice", Slice},
      {"Softmax", Softmax},
      {"SoftplusGrad", SoftplusGrad},
      {"Squeeze", Squeeze},
      {"StopGradient", Identity},
      {"Sum", Reduction},
      {"Tile", Tiled},
      {"Transpose", Transpose},
      {"ZerosLike", FillLike<0>},
      {"_UnaryOpsComposition", Composition},
  };
  const auto found = rules->find(op);
  return found == rules->end() ? nullptr : found->second;
}

// Empty unless that input is a constant.
Dims ConstantAt(const tf::Node& node, int input) {
  const tf::Node* source = nullptr;
  if (!node.input_node(input, &source).ok() || !source->IsConstant()) return {};
  return IntegersOf(AttributeOf<tf::Tensor>(source->attrs(), "value"));
}

// The stock kernels are as fast where they move the last axis, join many parts or whole ones, or
// tile along several axes. What is reshaped first is tiled only to broadcast it, as in a gradient.
bool CopiesFaster(const tf::Node& node) {
  const std::string& op = node.type_string();
  const int last = node.num_inputs() - 1;
  if (op == "Transpose") {
    const Dims order = ConstantAt(node, 1), runs = SwappedRuns(order);
    return !runs.empty() && runs[2] < static_cast<Index>(order.size());
  }
  if (op == "Tile") {
    const Dims multiples = ConstantAt(node, 1);
    const auto tiled =
        std::count_if(multiples.begin(), multiples.end(), [](Index n) { return n > 1; });
    const tf::Node* source = nullptr;
    return tiled < 2 ||
           (node.input_node(0, &source).ok() && RuleOf(source->type_string()) == Reshape);
  }
  return op != "ConcatV2" || (last <= 3 && ConstantAt(node, last) != Dims{0});
}

bool IsSplit(const std::string& op) { return op == "Split" || op == "SplitV"; }

}  // namespace

Dims Use::Integers(size_t input) const {
  Expect(inputs[input]->is_known);
  return IntegersOf(inputs[input]->known);
}

bool IsView(const std::string& op) {
  const Rule* rule = RuleOf(op);
  return rule == Identity || rule == Reshape || rule == ExpandDims || rule == Squeeze;
}

bool ReadsShapes(const std::string& op) {
  return op == "Shape" || op == "ShapeN" || op == "Size" || op == "Rank";
}

bool HasRule(const tf::Node& node) {
  const std::string& op = node.type_string();
  if (!(RuleOf(op) || Unary(op) || Binary(op) || IsSplit(op))) return false;
  for (const char* name : {"T", "SrcT", "DstT"}) {
    const auto type = AttributeOf<tf::DataType>(node.attrs(), name);
    if (type != tf::DT_INVALID && type != tf::DT_FLOAT && type != tf::DT_BOOL) return false;
  }
  const auto chain = AttributeOf<Names>(node.attrs(), "op_names");
  return std::all_of(chain.begin(), chain.end(), Unary) &&
         AttributeOf<std::string>(node.attrs(), "data_format") != "NCHW" && CopiesFaster(node);
}

Terms Lower(const Use& use) {
  const std::string& op = use.node.op();
  if (absl::EndsWith(op, "Grad")) ExpectOneShape(use);
  if (IsSplit(op)) return Split(use);
  if (Rule* rule = RuleOf(op)) return {rule(use)};
  return {use.inputs.size() == 1 ? use.arrays.Apply(op, use[0])
                                 : use.arrays.Apply(op, use[0], use[1])};
}

}  // namespace fusion
}  // namespace gradwire
