// Centred RMSProp in one pass over its tensors, where the stock kernel makes four.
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

// A variable whose last reading is still in use must be copied before it changes.
bool CanChangeInPlace(tf::Var& variable) {
  const tf::Tensor* value = variable.tensor();
  auto* buffer = const_cast<tf::TensorBuffer*>(tf::DMAHelper::buffer(value));
  return value->dtype() == tf::DT_FLOAT && !variable.copy_on_read_mode && buffer != nullptr &&
         buffer->RefCountIsOne() && buffer->root_buffer() == buffer && buffer->OwnsMemory();
}

// Gives the stock bits, by taking Eigen's quicker root for whole vectors and the exact one after.
class CenteredRmsPropOp : public ShortcutOp {
  using ShortcutOp::ShortcutOp;

  bool TakeShortcut(tf::OpKernelContext* context) override {
    std::array<tf::core::RefCountPtr<tf::Var>, 4> variables;
    std::set<tf::mutex*> mutexes;
    int input = 0;
    for (auto& variable : variables) {
      if (!tf::LookupResource(context, tf::HandleFromInput(context, input++), &variable).ok()) {
        return false;
      }
      mutexes.insert(variable->mu());
    }
    if (mutexes.size() != variables.size()) return false;
    // In order of address and whatever `use_locking` says, as the stock updates lock them.
    std::vector<std::unique_lock<tf::mutex>> locks;
    for (tf::mutex* mutex : mutexes) locks.emplace_back(*mutex);

    const tf::Tensor& gradient = context->input(8);
    for (auto& variable : variables) {
      if (!CanChangeInPlace(*variable) || !variable->tensor()->IsSameSize(gradient)) return false;
      if (context->input(input++).dims() != 0) return false;
    }
    const auto values = [&](size_t index) { return DataOf<float>(*variables[index]->tensor()); };
    const auto scalar = [&](int index) { return *DataOf<float>(context->input(index)); };
    const Update update{values(0), values(1),     values(2), values(3), DataOf<float>(gradient),
                        scalar(4), 1 - scalar(5), scalar(6), scalar(7)};
    const Index size = gradient.NumElements();
    Share(context, size / 8, 40, [update](Index begin, Index end) {
      for (Index at = 8 * begin; at < 8 * end; at += 8) update.Apply<__m256>(at);
    });
    for (Index at = size - size % 8; at < size; ++at) update.Apply<float>(at);
    return true;
  }

  struct Update {
    float *weights, *means, *squares, *moves;
    const float* gradients;
    float rate, share, momentum, epsilon;

    template <typename Values>
    void Apply(Index at) const {
      using Eigen::internal::ploadu;
      using Eigen::internal::pstoreu;
      const Values gradient = ploadu<Values>(gradients + at);
      Values mean = ploadu<Values>(means + at), square = ploadu<Values>(squares + at);
      mean += (gradient - mean) * share;
      square += (gradient * gradient - square) * share;
      const Values deviation = Eigen::internal::psqrt<Values>(square - mean * mean + epsilon);
      const Values move = ploadu<Values>(moves + at) * momentum + gradient * rate / deviation;
      pstoreu(means + at, mean), pstoreu(squares + at, square), pstoreu(moves + at, move);
      pstoreu(weights + at, ploadu<Values>(weights + at) - move);
    }
  };
};

GRADWIRE_OFFER("ResourceApplyCenteredRMSProp", kFloat32Label, CenteredRmsPropOp);

}  // namespace
}  // namespace gradwire
