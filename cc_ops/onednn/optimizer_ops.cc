// Centred RMSProp in one pass over its tensors, where the stock kernel makes four.
#include <immintrin.h>

#include <array>
#include <cmath>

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
 public:
  using ShortcutOp::ShortcutOp;
  static bool Accepts(const tf::AttrSlice& node) { return !AttributeOf<bool>(node, "use_locking"); }

 protected:
  bool TakeShortcut(tf::OpKernelContext* context) override {
    const tf::Tensor& gradient = context->input(8);
    std::array<tf::Tensor, 4> held;
    std::array<float, 4> scalars;
    for (int input = 0; input < 4; ++input) {
      tf::core::RefCountPtr<tf::Var> variable;
      const tf::Tensor& scalar = context->input(4 + input);
      if (!tf::LookupResource(context, tf::HandleFromInput(context, input), &variable).ok()) {
        return false;
      }
      if (!CanChangeInPlace(*variable) || !variable->tensor()->IsSameSize(gradient)) return false;
      if (scalar.dims() != 0) return false;
      held[static_cast<size_t>(input)] = *variable->tensor();
      scalars[static_cast<size_t>(input)] = *DataOf<float>(scalar);
    }
    const Update update{DataOf<float>(held[0]),
                        DataOf<float>(held[1]),
                        DataOf<float>(held[2]),
                        DataOf<float>(held[3]),
                        DataOf<float>(gradient),
                        scalars[0],
                        1 - scalars[1],
                        scalars[2],
                        scalars[3]};
    const Index size = gradient.NumElements();
    Share(context, size / 8, 40, [update](Index begin, Index end) {
      for (Index at = 8 * begin; at < 8 * end; at += 8) update.Apply<__m256>(at);
    });
    for (Index at = size - size % 8; at < size; ++at) update.Apply<float>(at);
    return true;
  }

 private:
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
