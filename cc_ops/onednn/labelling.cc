// The pass that has a session use our kernels.
#include "onednn/labelling.h"

#include <atomic>
#include <map>

#include "tensorflow/core/common_runtime/optimization_registry.h"
#include "tensorflow/core/util/device_name_utils.h"

namespace gradwire {
namespace {

std::atomic<Choice> chosen{Choice::kStock};
std::atomic<bool> is_bfloat16{false};

// By op and label.
std::map<std::pair<std::string, std::string>, Accepts*>& Offers() {
  static auto* offers = new std::map<std::pair<std::string, std::string>, Accepts*>;
  return *offers;
}

bool IsOffered(const tf::Node& node, const char* label) {
  const char* type = node.attrs().Find("dtype") ? "dtype" : "T";
  const auto offer = Offers().find({node.type_string(), label});
  return offer != Offers().end() && node.attrs().Find("_kernel") == nullptr && IsOnCpu(node) &&
         offer->second(node.attrs()) &&
         AttributeOf<tf::DataType>(node.attrs(), type) == tf::DT_FLOAT;
}

// It edits the session's own copy of a graph, after placement and Grappler. So the user's graph,
// and whatever is saved or exported from it, holds no label.
class LabelKernels : public tf::GraphOptimizationPass {
 public:
  tf::Status Run(const tf::GraphOptimizationPassOptions& options) override {
    if (chosen == Choice::kStock || options.graph == nullptr) return tf::Status::OK();
    for (tf::Node* node : (*options.graph)->op_nodes()) {
      if (is_bfloat16 && IsOffered(*node, kBfloat16Label)) {
        node->AddAttr("_kernel", kBfloat16Label);
      } else if (IsOffered(*node, kFloat32Label)) {
        node->AddAttr("_kernel", kFloat32Label);
      }
    }
    return tf::Status::OK();
  }
};

namespace optimization_registration = tf::optimization_registration;
REGISTER_OPTIMIZATION(tf::OptimizationPassRegistry::POST_REWRITE_FOR_EXEC, 100, LabelKernels);

}  // namespace

Choice Chosen() { return chosen; }

bool IsOnCpu(const tf::Node& node) {
  tf::DeviceNameUtils::ParsedName device;
  return tf::DeviceNameUtils::ParseFullName(node.assigned_device_name(), &device) &&
         device.type == tf::DEVICE_CPU;
}

bool Offer(const char* op, const char* label, Accepts* accepts) {
  return Offers().emplace(std::make_pair(op, label), accepts).second;
}

}  // namespace gradwire

extern "C" __attribute__((visibility("default"))) void gradwire_choose_kernels(int choice,
                                                                               bool is_bfloat16) {
  gradwire::chosen = static_cast<gradwire::Choice>(choice);
  gradwire::is_bfloat16 = is_bfloat16;
}
