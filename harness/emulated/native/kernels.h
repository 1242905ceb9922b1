// Serves CUDA's dispatch key with the CPU's kernels, under CUDA's rules on devices.
#pragma once
#include <ATen/core/dispatch/Dispatcher.h>

#include "effects.h"
#include "tensors.h"

namespace emulated {
using c10::OperatorHandle;

template <class Change>
void change_tensors(IValue& value, const Change& change) {
  if (value.isTensor() && value.toTensor().defined()) {
    value = change(value.toTensor());
  } else if (value.isList() && !value.isIntList()) {
    c10::impl::GenericList changed(value.toList().elementType());
    for (IValue item : value.toListRef()) {
      change_tensors(item, change);
      changed.push_back(std::move(item));
    }
    value = std::move(changed);
  }
}

inline Device first_gpu(ArrayRef<IValue> arguments) {
  auto is_on_gpu = [](const IValue& v) { return v.isTensor() && v.toTensor().is_cuda(); };
  for (const IValue& argument : arguments) {
    if (is_on_gpu(argument)) return argument.toTensor().device();
    if (argument.isDevice()) return {kCUDA, index_of(argument.toDevice())};
    if (argument.isList())
      for (const IValue& item : argument.toListRef())
        if (is_on_gpu(item)) return item.toTensor().device();
  }
  return {kCUDA, current_device};
}

// While it lives, the CPU's generator draws for the device's, and its own stream is left alone.
class DrawsForDevice {
  Generator cpu = at::detail::getDefaultCPUGenerator();
  Tensor before = cpu.get_state();

 public:
  explicit DrawsForDevice(Generator gpu) {
    uint64_t mixed =
        (gpu.current_seed() * 0x9E3779B97F4A7C15 + gpu.get_offset()) * 0xBF58476D1CE4E5B9;
    cpu.set_current_seed(mixed >> 32);  // it takes 32 bits
    gpu.set_offset(gpu.get_offset() + 4);
  }
  ~DrawsForDevice() { cpu.set_state(before); }
};

// It takes the arguments from the stack, and leaves the results there.
inline void run_now(const OperatorHandle& op, Stack* stack, Device device) {
  const auto& schema = op.schema();
  const size_t count = schema.arguments().size();
  c10::SmallVector<std::pair<Tensor, Tensor>, 8> twins;  // on the device, and on the host
  Maybe<Generator> generator;

  for (size_t position = 0; position < count; ++position) {
    IValue& value = torch::jit::peek(*stack, position, count);
    if (value.isDevice()) value = Device(kCPU);
    if (value.isGenerator()) {
      generator = std::exchange(value, IValue()).toGenerator();
      TORCH_CHECK(
          generator->device().is_cuda(), "Expected a 'cuda' device type for generator but found '",
          generator->device().type(), "'");
    }
    change_tensors(value, [&](const Tensor& t) {
      if (t.is_cpu()) return t;
      for (auto& [known, host] : twins)
        if (known.is_same(t)) return host;
      return twins.emplace_back(t, on_host(t)).second;
    });
  }
  {
    Maybe<DrawsForDevice> draws;
    if (op.hasTag(Tag::nondeterministic_seeded))
      draws.emplace(generator.value_or(default_generator(device.index())));
    op.redispatchBoxed(DispatchKeySet(DispatchKey::CPU), stack);
  }
  for (auto& [t, host] : twins) {
    if (t.sizes() == host.sizes() && t.storage().data() == host.storage().data()) continue;
    // The kernel has resized its `out`.
    t.unsafeGetTensorImpl()->set_sizes_and_strides(host.sizes(), host.strides());
    grow_to_fit(t);
    if (t.storage().data() != host.storage().data()) on_host(t).copy_(host);
  }
  const size_t results = schema.returns().size();
  for (size_t position = 0; position < results; ++position) {
    change_tensors(torch::jit::peek(*stack, position, results), [&](const Tensor& result) {
      for (auto& [t, host] : twins)
        if (host.is_same(result)) return t;
      return from_host(result);
    });
  }
}

inline std::vector<Tensor> tensors_in(ArrayRef<IValue> values) {
  std::vector<Tensor> all;
  for (const IValue& value : values) for_tensors(value, [&](const Tensor& t) { all.push_back(t); });
  return all;
}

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
    op.redispatchBoxed(DispatchKeySet(DispatchKey::CPU), &stack);
  } catch (const c10::Error&) {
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
    op.redispatchBoxed(DispatchKeySet(DispatchKey::CPU), &stack);
    const std::vector<Tensor> values = tensors_in(stack);
    for (size_t i = 0; i < outputs.size(); ++i)
      if (!outputs[i].is_set_to(values[i])) outputs[i].copy_(values[i]);
  };
}

inline void through_host(const OperatorHandle& op, Stack* stack) {
  const auto& schema = op.schema();
  const size_t count = schema.arguments().size();
  const ArrayRef<IValue> arguments = torch::jit::last(*stack, count);
  const Device device = first_gpu(arguments);
  check_arguments(op, arguments, device);
  c10::DeviceGuard there(device);

  Launch launch(schema.name(), device.index());
  for (size_t position = 0; position < count; ++position) {
    const bool writes = really_writes(schema, position, arguments);
    for_tensors(arguments[position], [&](const Tensor& t) {
      if (t.is_cuda()) launch.add(t, writes);
    });
  }
  // The random numbers come from the CPU's one generator, which only this thread may borrow.
  const bool host_needs_it = makes_host_wait(op, arguments);
  const bool can_be_later = !host_needs_it && !op.hasTag(Tag::nondeterministic_seeded);
  Maybe<Stack> unfilled;
  if (!launch.wait_for_memory(can_be_later ? Patience::OF_A_KERNEL : Patience::TO_THE_END)) {
    unfilled = unfilled_results(op, arguments.vec(), device);
    if (!unfilled) launch.wait_for_memory(Patience::TO_THE_END);
  }
  // They must outlive the note: the stack may hold the last reference.
  const std::vector<Tensor> inputs = tensors_in(arguments);
  std::function<void()> kernel;
  if (unfilled) {
    kernel = kernel_for_later(op, arguments.vec(), *unfilled);
    torch::jit::drop(*stack, count);
    stack->insert(stack->end(), unfilled->begin(), unfilled->end());
  } else {
    run_now(op, stack, device);
  }
  for (const IValue& result : torch::jit::last(*stack, schema.returns().size()))
    for_tensors(result, [&](const Tensor& t) { launch.add(t, true); });
  launch.note();
  if (kernel) launch.run_later(std::move(kernel));
  if (host_needs_it) host_waits(outstanding(launch.stream()));
}

// For a kernel that works on any device, since it only lays out memory or calls other ops.
inline void as_for_cpu(const OperatorHandle& op, Stack* stack) {
  op.redispatchBoxed(DispatchKeySet(DispatchKey::CPU), stack);
}

inline void decomposed(const OperatorHandle& op, Stack* stack) {
  op.callBoxedForDispatchKey(DispatchKey::CompositeImplicitAutograd, *stack);
}

// Only CUDA's softmax takes fp16 and gives fp32. Autograd casts the gradient back by itself.
inline void softmax(const OperatorHandle& op, Stack* stack) {
  IValue& input = torch::jit::peek(*stack, 0, 3);
  if (std::exchange(stack->back(), false).toBool()) input = input.toTensor().to(kFloat);
  through_host(op, stack);
}

inline void softmax_backward(const OperatorHandle& op, Stack* stack) {
  stack->back() = torch::jit::peek(*stack, 0, 4).toTensor().scalar_type();
  through_host(op, stack);
}

// A number on another device is fetched from there.
inline void fill_from_tensor(const OperatorHandle& op, Stack* stack) {
  Tensor filled = torch::jit::peek(*stack, 0, 2).toTensor(), number = stack->back().toTensor();
  if (number.is_cpu() || number.device() == filled.device()) return through_host(op, stack);
  filled.fill_(torch::jit::pop(*stack).toTensor().item());
}

inline void cannot_run(const OperatorHandle& op, Stack*) {
  TORCH_CHECK_NOT_IMPLEMENTED(
      false, op.schema().name(), " is a compiled CUDA kernel, which emulated GPUs cannot run");
}

inline void if_the_cpu_can(const OperatorHandle& op, Stack* stack) {
  op.hasComputedKernelForDispatchKey(DispatchKey::CPU) ? through_host(op, stack)
                                                       : cannot_run(op, stack);
}

}  // namespace emulated
