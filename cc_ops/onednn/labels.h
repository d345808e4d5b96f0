// Our kernels for TensorFlow's own ops run only where a node carries one of these labels.
#pragma once

namespace gradwire {

constexpr char kFloat32Label[] = "gradwire";
constexpr char kBfloat16Label[] = "gradwire_bf16";

}  // namespace gradwire
