// Makes the random ops in a data set's functions follow a key, and not the order of their calls.
#include <memory>

#include "kernels/mixing.h"
#include "ops/op_support.h"
#include "tensorflow/core/framework/node_def.pb.h"
#include "tensorflow/core/public/version.h"

namespace gradwire {
namespace {

// From now on, the draws that this thread runs follow from `key`.
REGISTER_OP("GradwireKeyDraws")
    .Input("key: int64")
    .SetIsStateful()
    .SetShapeFn(tf::shape_inference::NoOutputs);

struct DrawKey {
  uint64_t key;
  std::unordered_map<tf::int64, uint64_t> calls;  // Of each op, since the key was set.
};

thread_local std::unique_ptr<DrawKey> draw_key;

class KeyDrawsOp : public CatchingOp {
  using CatchingOp::CatchingOp;
  void Run(tf::OpKernelContext* context) override {
    draw_key.reset(new DrawKey{static_cast<uint64_t>(ScalarInput<tf::int64>(context, "key")), {}});
  }
};

// Stands in for any op with the attributes seed and seed2, and runs TensorFlow's own kernel with
// new ones. As in TensorFlow, two ops with equal seeds draw equal numbers, so that an image and its
// mask can be flipped alike. On a thread without a key, it is the stock op.
class KeyedDrawOp : public CatchingOp {
  using CatchingOp::CatchingOp;

  void Run(tf::OpKernelContext* context) override {
    if (draw_key) {
      const uint64_t stream = Mix(Mix(draw_key->key ^ Mix(seed_)) ^ seed2_);
      Stock(context, stream, Mix(draw_key->calls[number_]++))->Compute(context);
      return;
    }
    std::call_once(once_, [&] { unkeyed_ = Stock(context, seed_, seed2_); });
    unkeyed_->Compute(context);
  }

  std::unique_ptr<tf::OpKernel> Stock(tf::OpKernelContext* context, uint64_t seed, uint64_t seed2) {
    tf::NodeDef node = def();
    for (const char* name : {"_kernel", "seed", "seed2"}) node.mutable_attr()->erase(name);
    tf::AddNodeAttr("seed", static_cast<tf::int64>(seed), &node);
    tf::AddNodeAttr("seed2", static_cast<tf::int64>(seed2), &node);
    tf::Status status;
    auto kernel = tf::CreateOpKernel(tf::DEVICE_CPU, context->device(), context->get_allocator({}),
                                     node, TF_GRAPH_DEF_VERSION, &status);
    Require(status);
    return kernel;
  }

  const uint64_t seed_ = static_cast<uint64_t>(AttributeOf<tf::int64>(def(), "seed"));
  const uint64_t seed2_ = static_cast<uint64_t>(AttributeOf<tf::int64>(def(), "seed2"));
  const tf::int64 number_ = AttributeOf<tf::int64>(def(), "_gradwire_draw");
  std::once_flag once_;
  std::unique_ptr<tf::OpKernel> unkeyed_;
};

#define GRADWIRE_KEYED(op) \
  REGISTER_KERNEL_BUILDER(Name(op).Device(tf::DEVICE_CPU).Label("gradwire_keyed"), KeyedDrawOp)

GRADWIRE_KEYED("Multinomial");
GRADWIRE_KEYED("ParameterizedTruncatedNormal");
GRADWIRE_KEYED("RandomGamma");
GRADWIRE_KEYED("RandomPoissonV2");
GRADWIRE_KEYED("RandomShuffle");
GRADWIRE_KEYED("RandomStandardNormal");
GRADWIRE_KEYED("RandomUniform");
GRADWIRE_KEYED("RandomUniformInt");
GRADWIRE_KEYED("SampleDistortedBoundingBox");
GRADWIRE_KEYED("SampleDistortedBoundingBoxV2");
GRADWIRE_KEYED("TruncatedNormal");
REGISTER_KERNEL_BUILDER(Name("GradwireKeyDraws").Device(tf::DEVICE_CPU), KeyDrawsOp);

}  // namespace
}  // namespace gradwire
