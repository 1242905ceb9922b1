// What CUDA's kernels refuse, where the CPU's that stand in for them would not.
#pragma once
#include <ATen/core/dispatch/Dispatcher.h>

namespace emulated {
using namespace at;

// Calls `visit` with each tensor in an argument or a result, which may be a list.
template <class Visit>
void for_tensors(const IValue& value, const Visit& visit) {
  if (value.isTensor() && value.toTensor().defined()) visit(value.toTensor());
  if (value.isList() && !value.isIntList())
    for (const IValue& item : value.toListRef()) for_tensors(item, visit);
}

inline bool is_written(const c10::Argument& argument) {
  return argument.alias_info() && argument.alias_info()->isWrite();
}

// CUDA takes a number that it only reads, and the indices of `t[indices]`, from the CPU.
inline bool may_stay_on_cpu(const Tensor& t, const c10::Argument& argument) {
  bool indexes = argument.name() == "indices" && argument.type()->kind() == c10::ListType::Kind;
  return t.is_cpu() && (indexes || (t.dim() == 0 && !is_written(argument)));
}

// Throws what the op's CUDA kernel on `device` would throw for these arguments.
inline void check_arguments(const c10::OperatorHandle& op, ArrayRef<IValue> values, Device device) {
  const auto& schema = op.schema();
  for (size_t position = 0; position < values.size(); ++position) {
    for_tensors(values[position], [&](const Tensor& t) {
      TORCH_CHECK(
          t.device() == device || may_stay_on_cpu(t, schema.arguments()[position]),
          "Expected all tensors to be on the same device, but found at least two devices, ", device,
          " and ", t.device(), "! (in ", schema.name(), ")");
    });
  }
}

}  // namespace emulated
