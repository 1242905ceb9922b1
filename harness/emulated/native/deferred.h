// Kernels that are called before their inputs have arrived, and so have to run later.
#pragma once
#include "host_kernels.h"

namespace emulated {

// The op's results, without their values: a trial on zeros shows their shapes. If it has none, the
// op cannot run on zeros, or would resize an argument.
inline Maybe<Stack> unfilled_results(const OperatorHandle& op, Stack stack, Device device) {
  std::vector<std::pair<Tensor, Tensor>> zeros;  // each with the argument that it stands for
  for (IValue& value : stack) {
    change_tensors(value, [&](const Tensor& t) {
      if (t.is_cpu()) return t;
      Tensor blank = laid_out_as(t, at::zeros(bytes_spanned(t), kByte).storage(), DispatchKey::CPU);
      return zeros.emplace_back(blank, t).first;
    });
  }
  try {
    run_on_host(op, &stack);
  } catch (const std::exception&) {
    return {};
  }
  for (auto& [blank, t] : zeros)
    if (blank.sizes() != t.sizes()) return {};
  for (IValue& value : stack) {
    change_tensors(value, [&](const Tensor& result) {
      for (auto& [blank, t] : zeros)
        if (blank.is_same(result)) return t;
      return from_host(result);
    });
  }
  return stack;
}

inline std::function<void()> kernel_for_later(
    const OperatorHandle& op, Stack arguments, const Stack& results) {
  for (IValue& value : arguments)
    change_tensors(value, [](const Tensor& t) { return t.is_cpu() ? t.clone() : on_host(t); });
  std::vector<Tensor> outputs = tensors_in(results);
  std::ranges::transform(outputs, outputs.begin(), on_host);
  return [op, stack = std::move(arguments), outputs]() mutable {
    run_on_host(op, &stack);
    const std::vector<Tensor> values = tensors_in(stack);
    for (size_t i = 0; i < outputs.size(); ++i)
      if (!outputs[i].is_set_to(values[i])) outputs[i].copy_(values[i]);
  };
}

}  // namespace emulated
