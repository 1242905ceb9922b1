// What CUDA's kernels refuse, where the CPU's that stand in for them would not.
// The tables were read from torch's CUDA builds of 2.11 to 2.16. They name an op without its
// overload, and without the underscore of its in-place form.
#pragma once
#include <ATen/core/dispatch/Dispatcher.h>

#include <map>
#include <set>
#include <unordered_map>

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

// Most ops take a number from the CPU, as a tensor without dimensions. These do not, since their
// generated wrappers compare all devices. Other such wrappers belong to ops that need dimensions.
inline const std::set<std::string> kTakesNoCpuNumber = {
    "clamp", "clamp_min", "clamp_max", "equal", "isin", "bucketize", "searchsorted", "normal",
    "logaddexp", "logaddexp2", "nextafter", "igamma", "igammac", "gcd", "lcm", "complex", "polar",
    "index_select", "index_add", "index_copy", "index_reduce", "gather", "take", "put",
    "scatter", "scatter_add", "scatter_reduce", "masked_select", "masked_scatter",
    "addmm", "addmv", "addr", "addbmm", "baddbmm", "huber_loss", "nll_loss_forward",
    "_amp_foreach_non_finite_check_and_unscale", "_amp_update_scale",
    "addcdiv"};  // Its wrapper does not compare them, but its kernel reads only the device.

// These kernels fetch one argument from the CPU, and no other.
inline const std::map<std::string, std::string> kOnlyCpuNumber = {
    {"addcmul", "tensor2"}, {"lerp", "weight"},     {"masked_fill", "value"},
    {"_fused_adam", "lr"},  {"_fused_adamw", "lr"}, {"_fused_sgd", "lr"}, {"_fused_adagrad", "lr"}};

// The ops that only the CPU has for integers, each with the name that CUDA's error gives it.
inline const std::map<std::string, std::string> kNoIntegerKernel = {
    {"mm", "addmm_cuda"}, {"addmm", "addmm_cuda"}, {"addbmm", "addmm_cuda"},
    {"bmm", "baddbmm_cuda"}, {"baddbmm", "baddbmm_cuda"},
    {"addmv", "addmv_impl_cuda"}, {"dot", "dot"}, {"vdot", "dot"},
    {"convolution", "slow_conv2d_cuda"}, {"avg_pool2d", "avg_pool2d_out_cuda_frame"},
    {"max_pool2d_with_indices", "max_pool2d_with_indices_out_cuda_frame"},
    {"upsample_bilinear2d", "upsample_bilinear2d_out_frame"},
    {"upsample_bicubic2d", "upsample_bicubic2d_out_frame"}};

// What the tables say about one op.
struct Demands {
  std::string name;
  std::optional<std::string> only_cpu_number;  // An empty name admits no argument.
  std::optional<std::string> missing_integer_kernel;
  bool is_fused_optimizer, unscales;

  explicit Demands(const c10::FunctionSchema& schema) {
    if (schema.name().rfind("aten::", 0) == 0) name = schema.name().substr(6);
    if (!name.empty() && name.back() == '_') name.pop_back();
    // Of the clamps, only the `out` forms have no check in their wrappers.
    bool is_unchecked = name.rfind("clamp", 0) == 0 && schema.overload_name() == "Tensor_out";
    if (kTakesNoCpuNumber.count(name) && !is_unchecked) only_cpu_number = "";
    if (kOnlyCpuNumber.count(name)) only_cpu_number = kOnlyCpuNumber.at(name);
    if (kNoIntegerKernel.count(name)) missing_integer_kernel = kNoIntegerKernel.at(name);
    is_fused_optimizer = only_cpu_number == "lr";
    unscales = name == "_amp_foreach_non_finite_check_and_unscale";
  }
};

inline const Demands& demands_of(const c10::FunctionSchema& schema) {
  // It is never freed, since a thread may still run ops while its destructors do.
  thread_local auto* known = new std::unordered_map<const c10::FunctionSchema*, Demands>;
  return known->try_emplace(&schema, schema).first->second;
}

inline bool may_stay_on_cpu(
    const Tensor& t, const c10::Argument& argument, const Demands& demands) {
  if (!t.is_cpu()) return false;
  // The indices of `t[indices]` are copied to the device, and so are probabilities.
  if (argument.name() == "indices" && argument.type()->kind() == c10::ListType::Kind) return true;
  if (argument.name() == "p" && demands.name == "bernoulli") return true;
  if (demands.only_cpu_number && argument.name() != *demands.only_cpu_number) return false;
  return t.dim() == 0 && !is_written(argument);
}

inline void refuse_integers(const Demands& demands, ArrayRef<IValue> values) {
  const Tensor& first = values[0].toTensor();
  if (!c10::isIntegralType(first.scalar_type(), /*includeBool=*/true)) return;
  // No kernel is chosen for an empty operand. A batch of outer products may go to Triton's.
  for (const IValue& value : values.slice(0, std::min<size_t>(values.size(), 3)))
    if (value.isTensor() && value.toTensor().defined() && value.toTensor().numel() == 0) return;
  if (demands.name == "bmm" && first.size(-1) == 1) return;
  TORCH_CHECK_NOT_IMPLEMENTED(
      false, '"', *demands.missing_integer_kernel, "\" not implemented for '",
      first.scalar_type(), "'");
}

inline bool is_laid_out_like(const Tensor& t, const Tensor& model) {
  if (t.sizes() != model.sizes()) return false;
  for (int64_t dim = 0; dim < t.dim(); ++dim)
    if (t.size(dim) != 1 && t.stride(dim) != model.stride(dim)) return false;
  return t.is_non_overlapping_and_dense();
}

// A fused optimizer walks the memory of a parameter, its gradient and its state with one index.
inline void check_fused_layouts(const c10::FunctionSchema& schema, ArrayRef<IValue> values) {
  const auto parameters = values[0].toListRef();
  for (size_t position = 0; position < values.size(); ++position) {
    const std::string& name = schema.arguments()[position].name();
    if (!values[position].isList() || name == "state_steps") continue;
    const auto tensors = values[position].toListRef();
    for (size_t i = 0; i < std::min(tensors.size(), parameters.size()); ++i)
      TORCH_CHECK(
          is_laid_out_like(tensors[i].toTensor(), parameters[i].toTensor()) &&
              tensors[i].toTensor().dtype() == parameters[0].toTensor().dtype(),
          "params, grads, and optimizer states must have same dtype, device, and layout (argument ",
          name, " in ", schema.name(), ")");
  }
}

// Throws what the op's CUDA kernel on `device` would throw for these arguments.
inline void check_arguments(const c10::OperatorHandle& op, ArrayRef<IValue> values, Device device) {
  const auto& schema = op.schema();
  const Demands& demands = demands_of(schema);
  for (size_t position = 0; position < values.size(); ++position) {
    const c10::Argument& argument = schema.arguments()[position];
    for_tensors(values[position], [&](const Tensor& t) {
      TORCH_CHECK(
          t.device() == device || may_stay_on_cpu(t, argument, demands),
          "Expected all tensors to be on the same device, but found at least two devices, ", device,
          " and ", t.device(), "! (argument ", argument.name(), " in ", schema.name(), ")");
    });
  }
  if (demands.missing_integer_kernel) refuse_integers(demands, values);
  if (demands.is_fused_optimizer) check_fused_layouts(schema, values);
  if (demands.unscales)
    for_tensors(values[0], [](const Tensor& gradient) {
      TORCH_CHECK_NOT_IMPLEMENTED(
          gradient.scalar_type() != kBFloat16,
          "\"_amp_foreach_non_finite_check_and_unscale_cuda\" not implemented for 'BFloat16'");
    });
}

}  // namespace emulated
