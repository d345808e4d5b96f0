// Which of TensorFlow's ops can be fused, and what each means as arithmetic on arrays.
#pragma once

#include "fusion/arrays.h"
#include "tensorflow/core/graph/graph.h"

namespace gradwire {
namespace fusion {

// A tensor within a fused op. Integers are shapes and axes, which are known before it runs.
struct Term : Array {
  Term(Array array = {}) : Array(std::move(array)) {}

  bool is_known = false;
  tf::Tensor known;
};

using Terms = tf::gtl::InlinedVector<Term, 1>;

// One node, with its inputs.
struct Use {
  const Array& operator[](size_t input) const { return *inputs[input]; }
  Dims Integers(size_t input) const;

  const tf::NodeDef& node;
  tf::gtl::InlinedVector<const Term*, 4> inputs;
  Arrays& arrays;
};

// Whether `Lower` takes it.
bool HasRule(const tf::Node& node);

// Its outputs. Throws a Misfit.
Terms Lower(const Use& use);

// Whether it only gives a tensor another name or shape.
bool IsView(const std::string& op);

// Whether its results follow from the shapes of its inputs.
bool ReadsShapes(const std::string& op);

inline bool IsIndex(tf::DataType type) { return type == tf::DT_INT32 || type == tf::DT_INT64; }

}  // namespace fusion
}  // namespace gradwire
