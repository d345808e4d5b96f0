// Optimizers' updates in one pass over their tensors, where the stock kernels make three or four.
#include <immintrin.h>

#include <array>
#include <mutex>
#include <set>
#include <vector>

#include "onednn/shortcut.h"
#include "tensorflow/core/common_runtime/dma_helper.h"
#include "tensorflow/core/framework/resource_var.h"

namespace gradwire {
namespace {

using Eigen::internal::psqrt;

// A rule is made of the op's scalars, and moves the weight and its slots for one gradient.

struct CenteredRmsProp {
  enum { kVariables = 4, kScalars = 4 };

  explicit CenteredRmsProp(const float* scalars)
      : rate(scalars[0]), share(1 - scalars[1]), momentum(scalars[2]), epsilon(scalars[3]) {}

  template <typename Values>
  void Apply(Values gradient, Values* state) const {
    Values &weight = state[0], &mean = state[1], &square = state[2], &move = state[3];
    mean += (gradient - mean) * share;
    square += (gradient * gradient - square) * share;
    move = move * momentum + gradient * rate / psqrt<Values>(square - mean * mean + epsilon);
    weight -= move;
  }

  float rate, share, momentum, epsilon;
};

struct Adam {
  enum { kVariables = 3, kScalars = 6 };

  // The first two are the powers of the two decays.
  explicit Adam(const float* scalars)
      : rate(scalars[2] * std::sqrt(1 - scalars[1]) / (1 - scalars[0])),
        mean_share(1 - scalars[3]),
        square_share(1 - scalars[4]),
        epsilon(scalars[5]) {}

  template <typename Values>
  void Apply(Values gradient, Values* state) const {
    Values &weight = state[0], &mean = state[1], &square = state[2];
    mean += (gradient - mean) * mean_share;
    square += (gradient * gradient - square) * square_share;
    weight -= mean * rate / (psqrt<Values>(square) + epsilon);
  }

  float rate, mean_share, square_share, epsilon;
};

// A variable whose last reading is still in use must be copied before it changes. A gather holds no
// reading, but the variable's lock, so an embedding needs none of the copies that TensorFlow makes.
bool CanChangeInPlace(tf::Var& variable) {
  const tf::Tensor* value = variable.tensor();
  auto* buffer = const_cast<tf::TensorBuffer*>(tf::DMAHelper::buffer(value));
  return value->dtype() == tf::DT_FLOAT && buffer != nullptr && buffer->RefCountIsOne() &&
         buffer->root_buffer() == buffer && buffer->OwnsMemory();
}

// Gives the stock bits, by taking Eigen's quicker root for whole vectors and the exact one after.
template <typename Rule>
class UpdateOp : public ShortcutOp {
 public:
  using ShortcutOp::ShortcutOp;

  static bool Accepts(const tf::AttrSlice& node) {
    return !AttributeOf<bool>(node, "use_nesterov");
  }

 private:
  using State = std::array<float*, Rule::kVariables>;

  bool TakeShortcut(tf::OpKernelContext* context) override {
    const bool has_references = context->input_is_ref(0);
    std::array<tf::core::RefCountPtr<tf::Var>, Rule::kVariables> resources;
    std::set<tf::mutex*> mutexes;
    int input = 0;
    for (auto& resource : resources) {
      if (!has_references &&
          !tf::LookupResource(context, tf::HandleFromInput(context, input), &resource).ok()) {
        return false;
      }
      mutexes.insert(has_references ? context->input_ref_mutex(input) : resource->mu());
      ++input;
    }
    if (mutexes.size() != resources.size()) return false;
    // In order of address and whatever `use_locking` says, as the stock updates lock resources.
    std::vector<std::unique_lock<tf::mutex>> locks;
    for (tf::mutex* mutex : mutexes) locks.emplace_back(*mutex);

    float scalars[Rule::kScalars];
    for (float& scalar : scalars) {
      if (context->input(input).dims() != 0) return false;
      scalar = *DataOf<float>(context->input(input++));
    }
    const tf::Tensor& gradient = context->input(input);
    State state;
    for (size_t at = 0; at < state.size(); ++at) {
      if (!has_references && !CanChangeInPlace(*resources[at])) return false;
      const tf::Tensor value = has_references ? context->mutable_input(static_cast<int>(at), true)
                                              : *resources[at]->tensor();
      if (!value.IsInitialized() || !value.IsSameSize(gradient)) return false;
      state[at] = DataOf<float>(value);
    }

    const Rule rule(scalars);
    const float* gradients = DataOf<float>(gradient);
    const Index size = gradient.NumElements();
    Share(context, size / 8, 40, [=](Index begin, Index end) {
      Apply<__m256>(rule, state, gradients, 8 * begin, 8 * end);
    });
    Apply<float>(rule, state, gradients, size - size % 8, size);
    if (has_references) context->forward_ref_input_to_ref_output(0, 0);
    return true;
  }

  template <typename Values>
  static void Apply(Rule rule, State state, const float* gradients, Index begin, Index end) {
    using Eigen::internal::ploadu;
    for (Index at = begin; at < end; at += Index{sizeof(Values) / sizeof(float)}) {
      Values values[Rule::kVariables];
      for (size_t i = 0; i < state.size(); ++i) values[i] = ploadu<Values>(state[i] + at);
      rule.Apply(ploadu<Values>(gradients + at), values);
      for (size_t i = 0; i < state.size(); ++i) Eigen::internal::pstoreu(state[i] + at, values[i]);
    }
  }
};

GRADWIRE_OFFER("ApplyAdam", kFloat32Label, UpdateOp<Adam>);
GRADWIRE_OFFER("ResourceApplyAdam", kFloat32Label, UpdateOp<Adam>);
GRADWIRE_OFFER("ApplyCenteredRMSProp", kFloat32Label, UpdateOp<CenteredRmsProp>);
GRADWIRE_OFFER("ResourceApplyCenteredRMSProp", kFloat32Label, UpdateOp<CenteredRmsProp>);

}  // namespace
}  // namespace gradwire
