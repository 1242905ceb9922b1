// Chooses what computes an op on the host: one of our Python kernels, the CPU's kernel in a wider
// dtype, or the CPU's kernel as it is.
#pragma once
#include <ATen/PythonTorchFunctionTLS.h>
#include <c10/util/ScopeExit.h>

#include "arguments.h"
#include "tensors.h"

namespace emulated {
using c10::OperatorHandle;

inline std::vector<Tensor> tensors_in(ArrayRef<IValue> values) {
  std::vector<Tensor> all;
  for (const IValue& value : values) for_tensors(value, [&](const Tensor& t) { all.push_back(t); });
  return all;
}

// operators/kernels.py defines these before the device is switched on, with the op's own schema.
inline Maybe<OperatorHandle> python_kernel_of(const c10::FunctionSchema& schema) {
  if (!schema.name().starts_with("aten::")) return {};
  const std::string name = "emulated_host::" + schema.name().substr(6);
  return c10::Dispatcher::singleton().findSchema({name, schema.overload_name()});
}

// These compute 16-bit floats in fp32 and round once, as CUDA's kernels do. The CPU's own products
// are up to 30 times slower on a processor without 16-bit instructions, its layer norm rounds the
// statistics, and it lacks the rest.
inline const std::set<std::string> kComputedInFp32 = {
    "mm", "addmm", "bmm", "baddbmm", "convolution", "convolution_backward",
    "native_layer_norm", "native_layer_norm_backward",
    "avg_pool3d", "avg_pool3d_backward", "polygamma", "round", "rrelu_with_noise",
    "_upsample_bilinear2d_aa", "_upsample_bilinear2d_aa_backward",
    "_upsample_bicubic2d_aa", "_upsample_bicubic2d_aa_backward",
    "multi_margin_loss", "multi_margin_loss_backward",
    "multilabel_margin_loss_forward", "multilabel_margin_loss_backward"};

// The arguments' 16-bit dtype. With a mix of floats there is none, so the CPU's kernel objects.
inline Maybe<ScalarType> only_16_bit_dtype(
    const c10::FunctionSchema& schema, ArrayRef<IValue> arguments) {
  std::set<ScalarType> dtypes;
  for (size_t position = 0; position < arguments.size(); ++position) {
    const std::string& name = schema.arguments()[position].name();
    if (name == "mean" || name == "rstd") continue;  // a layer norm's statistics are fp32
    for_tensors(arguments[position], [&](const Tensor& t) {
      if (t.is_floating_point()) dtypes.insert(t.scalar_type());
    });
  }
  if (dtypes.size() != 1 || !(dtypes.contains(kHalf) || dtypes.contains(kBFloat16))) return {};
  return *dtypes.begin();
}

inline void run_widened(
    const OperatorHandle& op, Stack* stack, ScalarType narrow, ScalarType wide) {
  const auto& schema = op.schema();
  const size_t count = schema.arguments().size(), results = schema.returns().size();
  c10::SmallVector<std::pair<Tensor, Tensor>, 2> written;  // as given, and widened
  for (size_t position = 0; position < count; ++position) {
    change_tensors(torch::jit::peek(*stack, position, count), [&](const Tensor& t) {
      if (t.scalar_type() != narrow) return t;
      Tensor widened = t.to(wide);
      if (is_written(schema.arguments()[position])) written.emplace_back(t, widened);
      return widened;
    });
  }
  op.redispatchBoxed(DispatchKeySet(DispatchKey::CPU), stack);
  for (auto& [t, widened] : written) {
    if (t.sizes() != widened.sizes()) t.resize_(widened.sizes());
    t.copy_(widened);
  }
  const size_t rounded = schema.name() == "aten::native_layer_norm" ? 1 : results;
  for (size_t position = 0; position < rounded; ++position) {
    change_tensors(torch::jit::peek(*stack, position, results), [&](const Tensor& result) {
      for (auto& [t, widened] : written)
        if (widened.is_same(result)) return t;
      return result.scalar_type() == wide ? result.to(narrow) : result;
    });
  }
}

// The program's autocast and default device are not meant for the ops inside a kernel.
inline void run_python_kernel(const OperatorHandle& kernel, Stack* stack) {
  using Modes = at::impl::PythonTorchFunctionTLS;
  c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  at::AutoDispatchBelowADInplaceOrView no_autograd;
  const auto before = Modes::get_disabled_state();
  auto restore = c10::make_scope_exit([&] { Modes::set_disabled_state(before); });
  Modes::set_disabled_state(at::impl::TorchFunctionDisabledState::ALL_DISABLED);
  kernel.redispatchBoxed(DispatchKeySet(DispatchKey::CPU), stack);
}

// operators/unserved.py words the error.
inline void refuse(const std::string& kernel) {
  static const auto op = c10::Dispatcher::singleton().findSchemaOrThrow("emulated::refuse", "");
  Stack stack{kernel};
  run_python_kernel(op, &stack);
}

// Whether the CPU's kernel failed for want of a dtype that CUDA's has, by torch's table of ops.
inline bool is_only_for_cuda(const std::string& op, ScalarType dtype, const c10::Error& error) {
  if (op.starts_with("_fft_")) return dtype == kHalf || dtype == kComplexHalf;
  if (op == "nansum") return c10::isComplexType(dtype);
  if (!strstr(error.what(), "not implemented for")) return false;
  return dtype == kComplexHalf || (dtype == kBool && (op == "abs" || op == "trace"));
}

struct HostKernel {
  Maybe<OperatorHandle> in_python;
  bool computes_in_fp32, counts_integers;

  explicit HostKernel(const c10::FunctionSchema& schema) : in_python(python_kernel_of(schema)) {
    const std::string& name = demands_of(schema).name;
    computes_in_fp32 = kComputedInFp32.contains(name);
    counts_integers = name == "histc";
  }
};

// It takes arguments on the host from the stack, and leaves the results there.
inline void run_on_host(const OperatorHandle& op, Stack* stack) {
  const auto& schema = op.schema();
  // It is never freed, since a thread may still run ops while its destructors do.
  thread_local auto* known = new std::unordered_map<const c10::FunctionSchema*, HostKernel>;
  const HostKernel& kernel = known->try_emplace(&schema, schema).first->second;
  const ArrayRef<IValue> arguments = torch::jit::last(*stack, schema.arguments().size());
  if (kernel.in_python) return run_python_kernel(*kernel.in_python, stack);

  const bool starts_with_tensor =
      !arguments.empty() && arguments[0].isTensor() && arguments[0].toTensor().defined();
  const auto dtype = starts_with_tensor ? arguments[0].toTensor().scalar_type() : kFloat;
  if (kernel.counts_integers && c10::isIntegralType(dtype, /*includeBool=*/false))
    return run_widened(op, stack, dtype, kDouble);
  if (kernel.computes_in_fp32)
    if (auto narrow = only_16_bit_dtype(schema, arguments))
      return run_widened(op, stack, *narrow, kFloat);
  try {
    op.redispatchBoxed(DispatchKeySet(DispatchKey::CPU), stack);
  } catch (const c10::Error& error) {
    if (is_only_for_cuda(demands_of(schema).name, dtype, error))
      refuse(schema.name() + "[" + toString(dtype) + "]");
    throw;
  }
}

}  // namespace emulated
