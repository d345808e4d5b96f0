// The three ops around the two sums of a PowerSGD bucket (kernels/low_rank.h).
//
// `p` holds each tensor's P, or the tensor itself if it is not factored, and `q` each one's Q. A
// list of slots has one for each gradient; `residuals` and `momenta` may be empty instead.
#include <vector>

#include "ops/bucket_op.h"

namespace gradwire {
namespace {

// Stages M = residual + gamma * gradient in the residual's slot, and gives this rank's P = M Q.
REGISTER_OP("GradwireLowRankProject")
    .Input("gradients: N * float")
    .Input("gamma: float")
    .Output("p: float")
    .Attr("N: int >= 1")
    .Attr("rank: int >= 1")
    .Attr("residuals: list(string)")
    .Attr("warm_starts: list(string)")
    .Attr("seed: int")
    .SetIsStateful()
    .SetShapeFn(Vectors);

// Makes the ranks' sum of P orthonormal, and gives this rank's Q = M' P.
REGISTER_OP("GradwireLowRankRefine")
    .Input("gradients: N * float")
    .Input("p_sum: float")
    .Output("p: float")
    .Output("q: float")
    .Attr("N: int >= 1")
    .Attr("rank: int >= 1")
    .Attr("residuals: list(string)")
    .SetIsStateful()
    .SetShapeFn(Vectors);

// Gives the results, in the gradients' memory where nothing else needs it, and stages the next
// residual, Q and momentum. Unless `finite`, which all ranks agree on, they are meaningless.
REGISTER_OP("GradwireLowRankExpand")
    .Input("gradients: N * float")
    .Input("p: float")
    .Input("q_sum: float")
    .Input("factor: float")
    .Output("results: N * float")
    .Output("finite: bool")
    .Attr("N: int >= 1")
    .Attr("rank: int >= 1")
    .Attr("residuals: list(string)")
    .Attr("warm_starts: list(string)")
    .Attr("momenta: list(string)")
    .Attr("momentum: float")
    .Attr("ranks: int >= 1")
    .SetIsStateful()
    .SetShapeFn(LikeInputsThenFlag);

// Where each gradient's factors lie in `p` and `q`.
struct Layout {
  struct Entry {
    int input;
    Factoring shape;
    size_t p_at, q_at;
  };

  std::vector<Entry> entries;
  size_t p_size = 0, q_size = 0;
};

class LowRankOp : public ExchangeOp {
 public:
  using ExchangeOp::ExchangeOp;

 protected:
  Layout LayOut(tf::OpKernelContext* context) const {
    Layout layout;
    for (int i = 0; i < tensors_; ++i) {
      const tf::Tensor& gradient = context->input(i);
      const tf::int64 channels = gradient.dims() ? gradient.dim_size(gradient.dims() - 1) : 1;
      const Factoring shape = Factoring::Of(SizeOf(gradient), static_cast<size_t>(channels),
                                            static_cast<size_t>(rank_));
      layout.entries.push_back({i, shape, layout.p_size, layout.q_size});
      layout.p_size += shape.p_size();
      layout.q_size += shape.q_size();
    }
    return layout;
  }

  bool HasResidual(const Factoring& shape) const { return shape.rank > 0 && !residuals_.empty(); }

  // The input that comes `place` after the gradients.
  const float* Factors(tf::OpKernelContext* context, int place, size_t size) const {
    const tf::Tensor& factors = context->input(tensors_ + place);
    if (SizeOf(factors) != size) throw DamagedPayload("its factors do not fit the tensors");
    return DataOf<float>(factors);
  }

  const Names warm_starts_ = AttributeOf<Names>(def(), "warm_starts");
  // Null only in an op that has failed to start.
  const std::unique_ptr<LowRankKernels> kernels_ =
      instructions_.make_low_rank ? instructions_.make_low_rank() : nullptr;

 private:
  const tf::int64 rank_ = AttributeOf<tf::int64>(def(), "rank");
};

class ProjectOp : public LowRankOp {
  using LowRankOp::LowRankOp;

  void Run(tf::OpKernelContext* context) override {
    const Layout layout = LayOut(context);
    const float gamma = ScalarInput<float>(context, "gamma");
    if (gamma != 1 && residuals_.empty()) throw std::invalid_argument("gamma needs residuals");
    float* const p = Output(context, 0, VectorOf(layout.p_size));
    Buffer<float> q;
    for (const Layout::Entry& entry : layout.entries) {
      const Factoring& shape = entry.shape;
      LockedSlots slots(context);
      Source source{DataOf<float>(context->input(entry.input)), shape.size(), gamma, {}, {}, 0};
      if (HasResidual(shape)) {
        Slot& slot = slots.Lock(residuals_, entry.input);
        source.residual = {slot.Current(source.size), slot.Stage(source.size, context->step_id())};
      }
      if (shape.rank > 0) {
        q.Resize(shape.q_size());
        WarmStart(slots.Lock(warm_starts_, entry.input).Current(q.size()), shape.rank, shape.rows,
                  static_cast<uint64_t>(seed_), q.data());
      }
      kernels_->Project(shape, source, q.data(), IntraOpWorkers(context), p + entry.p_at);
    }
  }

  const tf::int64 seed_ = AttributeOf<tf::int64>(def(), "seed");
};

class RefineOp : public LowRankOp {
  using LowRankOp::LowRankOp;

  void Run(tf::OpKernelContext* context) override {
    const Layout layout = LayOut(context);
    float* const p = Output(context, 0, VectorOf(layout.p_size));
    float* const q = Output(context, 1, VectorOf(layout.q_size));
    std::copy_n(Factors(context, 0, layout.p_size), layout.p_size, p);
    for (const Layout::Entry& entry : layout.entries) {
      LockedSlots slots(context);
      const float* m = HasResidual(entry.shape)
                           ? slots.Lock(residuals_, entry.input).Staged(entry.shape.size())
                           : DataOf<float>(context->input(entry.input));
      kernels_->Refine(entry.shape, m, p + entry.p_at, IntraOpWorkers(context), q + entry.q_at);
    }
  }
};

class ExpandOp : public LowRankOp {
  using LowRankOp::LowRankOp;

  void Run(tf::OpKernelContext* context) override {
    const Layout layout = LayOut(context);
    const float* const p = Factors(context, 0, layout.p_size);
    const float* const q = Factors(context, 1, layout.q_size);
    const float factor = ScalarInput<float>(context, "factor");
    bool finite = true;
    for (const Layout::Entry& entry : layout.entries) {
      const Factoring& shape = entry.shape;
      const size_t size = shape.size();
      LockedSlots slots(context);
      Expansion expansion = {};
      expansion.p = p + entry.p_at;
      expansion.q = q + entry.q_at;
      expansion.ranks = static_cast<float>(ranks_);
      expansion.result =
          recyclers_[static_cast<size_t>(entry.input)].OutputLikeInput(context, entry.input);
      expansion.factor = factor;
      if (HasResidual(shape)) expansion.residual = slots.Lock(residuals_, entry.input).Staged(size);
      if (!momenta_.empty() && size > 0) {
        Slot& slot = slots.Lock(momenta_, entry.input);
        expansion.momentum = {slot.Current(size), slot.Stage(size, context->step_id()), momentum_};
      }
      if (shape.rank > 0) {
        float* const next =
            slots.Lock(warm_starts_, entry.input).Stage(shape.q_size(), context->step_id());
        std::copy_n(expansion.q, shape.q_size(), next);
      }
      finite &= kernels_->Expand(shape, expansion, IntraOpWorkers(context));
    }
    OutputFlag(context, finite);
  }

  const int ranks_ = AttributeOf<int>(def(), "ranks");
  std::vector<Recycler> recyclers_{static_cast<size_t>(tensors_)};
};

REGISTER_KERNEL_BUILDER(Name("GradwireLowRankProject").Device(tf::DEVICE_CPU), ProjectOp);
REGISTER_KERNEL_BUILDER(Name("GradwireLowRankRefine").Device(tf::DEVICE_CPU), RefineOp);
REGISTER_KERNEL_BUILDER(Name("GradwireLowRankExpand").Device(tf::DEVICE_CPU), ExpandOp);

}  // namespace
}  // namespace gradwire
