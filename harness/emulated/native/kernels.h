// Serves CUDA's dispatch key with the CPU's kernels, under CUDA's rules on devices.
#pragma once
#include <ATen/core/dispatch/Dispatcher.h>

#include "deferred.h"
#include "effects.h"
#include "graphs.h"

namespace emulated {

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
    if (draws_numbers(op, torch::jit::last(*stack, count)))
      draws.emplace(generator.value_or(default_generator(device.index())));
    run_on_host(op, stack);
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
      if (result.is_nested()) refuse(schema.name() + "[NestedTensorCUDA]");
      if (result.layout() != kStrided) refuse(schema.name() + "[SparseCUDA]");
      return from_host(result);
    });
  }
}

// Runs the op on tensors of this number in place of its arguments, which do not hold their values
// yet. That checks the arguments, sizes an `out`, and gives the results their shapes.
inline Stack results_of_trial(const OperatorHandle& op, Stack trial, Device device, int number) {
  std::vector<std::pair<Tensor, Tensor>> blanks;  // each with the argument that it stands for
  for (IValue& value : trial) {
    change_tensors(value, [&](const Tensor& t) {
      if (t.is_cpu()) return t;
      Tensor memory = at::zeros(t.numel() ? bytes_spanned(t) : 0, kByte);
      if (number && t.numel()) memory.view(t.scalar_type()).fill_(number);
      Tensor blank = laid_out_as(t, from_host(memory).storage(), DispatchKey::CUDA);
      return blanks.emplace_back(blank, t).first;
    });
  }
  run_now(op, &trial, device);
  for (auto& [blank, t] : blanks) {
    if (blank.sizes() == t.sizes()) continue;
    t.unsafeGetTensorImpl()->set_sizes_and_strides(blank.sizes(), blank.strides());
    grow_to_fit(t);
  }
  for (IValue& value : trial) {
    change_tensors(value, [&](const Tensor& result) {
      for (auto& [blank, t] : blanks)
        if (blank.is_same(result)) return t;
      return result;
    });
  }
  return trial;
}

// It takes the arguments from the stack, and leaves results there that a replay will fill.
inline void capture_kernel(const OperatorHandle& op, Stack* stack, Device device, Launch& launch) {
  Stack arguments = torch::jit::pop(*stack, op.schema().arguments().size());
  if (makes_host_wait(op, arguments)) require_not_captured(outstanding(launch.stream()));
  const IValue& given = argument_named("generator", op.schema(), arguments);
  const Generator generator =
      given.isGenerator() ? given.toGenerator() : default_generator(device.index());
  const bool draws = draws_numbers(op, arguments) && generator.device().is_cuda();
  const Graph::Node node = draws ? node_that_draws(generator) : Graph::Node();
  Stack results;
  try {
    results = results_of_trial(op, arguments, device, 0);
  } catch (const c10::Error&) {  // as of a division by zero
    if (node.draws) node.draws->generator.set_offset(node.draws->first_offset + node.offset);
    results = results_of_trial(op, arguments, device, 1);
  }
  for (const Tensor& t : tensors_in(results)) launch.add(t, true);
  for (IValue& value : arguments) {
    if (value.isDevice()) value = Device(kCPU);
    if (value.isGenerator()) value = IValue();
  }
  std::function<void()> kernel = kernel_for_later(op, arguments, results);
  if (node.draws) {
    kernel = [kernel, generator = node.draws->generator] {
      DrawsForDevice draws(generator);
      kernel();
    };
  }
  capture(launch, std::move(kernel), node);
  stack->insert(stack->end(), results.begin(), results.end());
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
  if (is_capturing(launch.stream())) return capture_kernel(op, stack, device, launch);
  // The random numbers come from the CPU's one generator, which only this thread may borrow.
  const bool host_needs_it = makes_host_wait(op, arguments);
  const bool can_be_later = !host_needs_it && !draws_numbers(op, arguments);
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

inline void cannot_run(const OperatorHandle& op, Stack*) { refuse(op.schema().name()); }

inline void no_such_tensors(const OperatorHandle& op, DispatchKeySet keys, Stack*) {
  refuse(op.schema().name() + "[" + toString(keys.highestPriorityTypeId()) + "]");
}

inline void if_the_cpu_can(const OperatorHandle& op, Stack* stack) {
  op.hasComputedKernelForDispatchKey(DispatchKey::CPU) ? through_host(op, stack)
                                                       : cannot_run(op, stack);
}

}  // namespace emulated
