// Kernels for TensorFlow's dense and batched products.
#include "onednn/products.h"
#include "onednn/shortcut.h"

namespace gradwire {
namespace {

class ProductOp : public ShortcutOp {
 public:
  using ShortcutOp::ShortcutOp;

  static bool Accepts(const tf::AttrSlice& node) {
    const auto fused = AttributeOf<Names>(node, "fused_ops");
    return fused.empty() || (Fusions().count(fused) && Fusions().at(fused) != Activation::kElu);
  }

 protected:
  bool TakeShortcut(tf::OpKernelContext* context) override {
    const tf::Tensor &left = context->input(0), &right = context->input(1);
    const int axes = left.dims() - 2;
    if (axes < 0 || (axes > 0 && !is_batched_) || right.dims() != left.dims()) return false;
    tf::TensorShape shape;
    for (int axis = 0; axis < axes; ++axis) {
      if (left.dim_size(axis) != right.dim_size(axis)) return false;
      shape.AddDim(left.dim_size(axis));
    }
    const Index count = shape.num_elements();
    const Index rows = left.dim_size(axes + turns_left_),
                depth = left.dim_size(axes + !turns_left_);
    const Index columns = right.dim_size(axes + !turns_right_);
    if (right.dim_size(axes + turns_right_) != depth) return false;
    if (count == 0 || !IsFaster(rows, depth, columns)) return false;
    if (!fused_.empty() && context->input(2).shape() != tf::TensorShape{columns}) return false;

    shape.AppendShape({rows, columns});
    float* result = Output(context, 0, shape);
    IntraOpPool pool(context, shape.num_elements() * depth);
    const auto multiply = [&](int, Index at) {
      Multiply(
          {DataOf<float>(left) + at * rows * depth, left.dim_size(axes + 1), turns_left_},
          {DataOf<float>(right) + at * depth * columns, right.dim_size(axes + 1), turns_right_},
          result + at * rows * columns, rows, depth, columns, pool);
    };
    if (count >= pool.get_num_threads() && count > 1) {
      ForEach(pool, count, multiply);
    } else {
      for (Index at = 0; at < count; ++at) multiply(0, at);
    }
    if (fused_.empty()) return true;
    Activate(result, rows, columns, DataOf<float>(context->input(2)), Fusions().at(fused_), pool);
    return true;
  }

 private:
  // The stock kernels start sooner, and are as fast on vectors. They are faster where a few rows
  // meet a wide factor, which oneDNN then reads in place.
  bool IsFaster(Index rows, Index depth, Index columns) const {
    const bool is_wide = !turns_right_ && depth >= 256 && columns >= 2048;
    if (is_wide && rows <= (turns_left_ ? 64 : 4)) return false;
    return std::min({rows, depth, columns}) > 1 && rows * depth * columns >= 1 << 13 && HasAvx2();
  }

  bool IsSet(const char* dense, const char* batched) const {
    return AttributeOf<bool>(def(), is_batched_ ? batched : dense);
  }

  const bool is_batched_ = def().attr().count("adj_x") > 0;
  const bool turns_left_ = IsSet("transpose_a", "adj_x"),
             turns_right_ = IsSet("transpose_b", "adj_y");
  const Names fused_ = AttributeOf<Names>(def(), "fused_ops");
};

GRADWIRE_OFFER("MatMul", kFloat32Label, ProductOp);
GRADWIRE_OFFER("_FusedMatMul", kFloat32Label, ProductOp);
GRADWIRE_OFFER("BatchMatMul", kFloat32Label, ProductOp);
GRADWIRE_OFFER("BatchMatMulV2", kFloat32Label, ProductOp);

}  // namespace
}  // namespace gradwire
