// The two ops on either side of the collective that carries embedding gradients (kernels/rows.h).
#include <cstring>
#include <vector>

#include "kernels/rows.h"
#include "ops/bucket_op.h"

namespace gradwire {
namespace {

using tf::shape_inference::InferenceContext;

// GradwireEncode for gradients that are rows of tables. `lengths` counts each table's rows.
// `value_bytes` and `id_bytes` are the sizes of a value and of an id before they were cast.
REGISTER_OP("GradwireEncodeRows")
    .Input("values: N * float")
    .Input("params: double")
    .Input("streams: int64")
    .Input("ids: N * int64")
    .Input("lengths: int64")
    .Input("gamma: float")
    .Output("payload: uint8")
    .Attr("N: int >= 1")
    .Attr("codec: string")
    .Attr("kind: {'plain', 'share', 'vote'}")
    .Attr("value_bytes: list(int)")
    .Attr("id_bytes: list(int)")
    .Attr("residuals: list(string) = []")
    .Attr("beta: float = 1.0")
    .Attr("momenta: list(string) = []")
    .Attr("momentum: float = 0.0")
    .Attr("sweeps: list(string) = []")
    .SetIsStateful()
    .SetShapeFn(Vectors);

// Decodes `count` gathered payloads into each table's rows, in ascending order and each once. They
// have the shape of those in `like`. If any rank overflowed, `finite` is false and each result is
// one row of NaNs.
REGISTER_OP("GradwireDecodeRows")
    .Input("like: N * float")
    .Input("params: double")
    .Input("streams: int64")
    .Input("payloads: uint8")
    .Input("lengths: int64")
    .Input("factor: float")
    .Output("values: N * float")
    .Output("ids: N * int64")
    .Output("finite: bool")
    .Attr("N: int >= 1")
    .Attr("codec: string")
    .Attr("kind: {'plain', 'share', 'vote'}")
    .Attr("value_bytes: list(int)")
    .Attr("count: int >= 1")
    .Attr("divisor: float")
    .Attr("momenta: list(string) = []")
    .Attr("momentum: float = 0.0")
    .SetIsStateful()
    .SetShapeFn([](InferenceContext* c) {
      const int tables = c->num_outputs() / 2;
      for (int i = 0; i < tables; ++i) {
        tf::shape_inference::ShapeHandle shape;
        TF_RETURN_IF_ERROR(c->ReplaceDim(c->input(i), 0, c->UnknownDim(), &shape));
        c->set_output(i, shape);
        c->set_output(tables + i, c->Vector(InferenceContext::kUnknownDim));
      }
      c->set_output(2 * tables, c->Scalar());
      return tf::Status::OK();
    });

CodecKind KindNamed(const std::string& name) {
  if (name == "plain") return CodecKind::kPlain;
  return name == "share" ? CodecKind::kShare : CodecKind::kVote;
}

class RowOp : public BucketOp {
 public:
  using BucketOp::BucketOp;

 protected:
  RowBucket MakeBucket(tf::OpKernelContext* context) const {
    const tf::Tensor& lengths = context->input(num_inputs() - 2);
    if (lengths.NumElements() != tensors_) throw std::invalid_argument("each table needs a length");
    std::vector<Table> tables;
    for (int i = 0; i < tensors_; ++i) {
      const bool is_half = value_bytes_.at(static_cast<size_t>(i)) == 2;
      tables.push_back({DataOf<size_t>(lengths)[i],
                        static_cast<size_t>(ShapeOf(context, i, 1).num_elements()),
                        is_half ? 2u : 4u});
    }
    return {make_codec_, codec_, Params(context), kind_, tables};
  }

  // That of so many rows of a table.
  static tf::TensorShape ShapeOf(tf::OpKernelContext* context, int table, size_t rows) {
    tf::TensorShape shape = context->input(table).shape();
    if (shape.dims() == 0) throw std::invalid_argument("a scalar has no rows");
    shape.set_dim(0, static_cast<tf::int64>(rows));
    return shape;
  }

  const CodecKind kind_ = KindNamed(AttributeOf<std::string>(def(), "kind"));
  const std::vector<int> value_bytes_ = AttributeOf<std::vector<int>>(def(), "value_bytes");
};

class EncodeRowsOp : public RowOp {
  using RowOp::RowOp;

  void Run(tf::OpKernelContext* context) override {
    const RowBucket bucket = MakeBucket(context);
    LockedSlots slots(context);
    std::vector<RowSource> sources;
    for (int i = 0; i < tensors_; ++i) {
      const tf::Tensor &values = context->input(i), &ids = context->input(tensors_ + 2 + i);
      if (values.dim_size(0) != ids.NumElements()) {
        throw std::invalid_argument("IndexedSlices need one index for each row of their values");
      }
      const size_t table = sources.size();
      const size_t plain_bytes = SizeOf(values) * static_cast<size_t>(value_bytes_[table]) +
                                 SizeOf(ids) * static_cast<size_t>(id_bytes_.at(table));
      sources.push_back({DataOf<int64_t>(ids),
                         DataOf<float>(values),
                         SizeOf(ids),
                         plain_bytes,
                         ScalarInput<float>(context, "gamma"),
                         {slots.LockIfNamed(residuals_, i), beta_},
                         {slots.LockIfNamed(momenta_, i), momentum_},
                         slots.LockIfNamed(sweeps_, i),
                         Stream(context, i),
                         context->step_id()});
    }
    const Buffer<uint8_t> bytes = bucket.Encode(sources, IntraOpWorkers(context));
    std::copy_n(bytes.data(), bytes.size(), Output<uint8_t>(context, 0, VectorOf(bytes.size())));
  }

  const std::vector<int> id_bytes_ = AttributeOf<std::vector<int>>(def(), "id_bytes");
  const Names sweeps_ = AttributeOf<Names>(def(), "sweeps");
};

class DecodeRowsOp : public RowOp {
  using RowOp::RowOp;

  void Run(tf::OpKernelContext* context) override {
    LockedSlots slots(context);
    std::vector<RowTarget> targets;
    for (int i = 0; i < tensors_; ++i) {
      targets.push_back({divisor_,
                         ScalarInput<float>(context, "factor"),
                         Stream(context, i),
                         {slots.LockIfNamed(momenta_, i), momentum_},
                         context->step_id()});
    }
    std::vector<Rows> results;
    const bool finite = MakeBucket(context).Decode(Arrived(context), count_,
                                                   IntraOpWorkers(context), targets, &results);
    for (int i = 0; i < tensors_; ++i) {
      const Rows* const rows = finite ? &results[static_cast<size_t>(i)] : nullptr;
      const tf::TensorShape shape = ShapeOf(context, i, rows ? rows->ids.size() : 1);
      const auto size = static_cast<size_t>(shape.num_elements());
      float* const values = Output(context, i, shape);
      int64_t* const ids = Output<int64_t>(context, tensors_ + i, {shape.dim_size(0)});
      if (rows) {
        std::copy_n(rows->values.data(), size, values);
        std::copy(rows->ids.begin(), rows->ids.end(), ids);
      } else {
        std::memset(values, kNanByte, size * sizeof(float));
        *ids = 0;
      }
    }
    OutputFlag(context, finite);
  }
};

REGISTER_KERNEL_BUILDER(Name("GradwireEncodeRows").Device(tf::DEVICE_CPU), EncodeRowsOp);
REGISTER_KERNEL_BUILDER(Name("GradwireDecodeRows").Device(tf::DEVICE_CPU), DecodeRowsOp);

}  // namespace
}  // namespace gradwire
