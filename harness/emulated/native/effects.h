// What an op's CUDA kernel does that its schema does not say.
#pragma once
#include <set>

#include "arguments.h"

namespace emulated {

inline const IValue& argument_named(
    const char* name, const c10::FunctionSchema& schema, ArrayRef<IValue> values) {
  static const IValue none;
  auto position = schema.argumentIndexWithName(name);
  return position ? values[*position] : none;
}

inline bool really_writes(
    const c10::FunctionSchema& schema, size_t position, ArrayRef<IValue> values) {
  const c10::Argument& argument = schema.arguments()[position];
  if (argument.name().starts_with("running_") && schema.name() == "aten::native_batch_norm")
    return argument_named("training", schema, values).toBool();
  if (argument.name().starts_with("running_") &&
      schema.name().starts_with("aten::batch_norm_gather_stats"))
    return true;
  if (argument.name() == "grads" && schema.name().starts_with("aten::_fused_"))  // to unscale them
    return !argument_named("grad_scale", schema, values).isNone();
  return is_written(argument);
}

// Attention is tagged as random, but only its forward pass draws, and only with dropout.
inline bool draws_numbers(const c10::OperatorHandle& op, ArrayRef<IValue> values) {
  if (!op.hasTag(Tag::nondeterministic_seeded)) return false;
  const IValue& dropout = argument_named("dropout_p", op.schema(), values);
  if (!dropout.isDouble()) return true;
  const std::string& name = op.schema().name();
  return dropout.toDouble() > 0 && !name.ends_with("_backward") && !name.ends_with("_choice");
}

// A mask is turned into indices, whose number the host must know. Indices and values from the CPU
// are copied to the device first, and that copy blocks.
inline bool indexing_makes_host_wait(const c10::FunctionSchema& schema, ArrayRef<IValue> values) {
  int indices = 0, masks = 0, on_cpu = 0;
  for_tensors(argument_named("indices", schema, values), [&](const Tensor& t) {
    ++indices, masks += t.scalar_type() == kBool || t.scalar_type() == kByte, on_cpu += t.is_cpu();
  });
  const IValue& put = argument_named("values", schema, values);
  const bool puts_a_number = put.isTensor() && put.toTensor().is_cpu();
  const bool is_a_masked_fill = puts_a_number && indices == 1 && masks == 1 && !on_cpu &&
                                !argument_named("accumulate", schema, values).toBool();
  return !is_a_masked_fill && (masks || on_cpu || puts_a_number);
}

// Whether the kernel brings something back to the host, and so waits for its stream.
inline bool makes_host_wait(const c10::OperatorHandle& op, ArrayRef<IValue> values) {
  static const std::set<std::string> untagged = {
      "aten::_unique", "aten::_linalg_svd", "aten::_linalg_eigh", "aten::linalg_eig",
      "aten::embedding_renorm_"};
  const auto& schema = op.schema();
  const std::string& name = schema.name();
  if (name == "aten::index" || name == "aten::_index_put_impl_")
    return indexing_makes_host_wait(schema, values);
  if (name == "aten::repeat_interleave")
    return argument_named("output_size", schema, values).isNone();
  return op.hasTag(Tag::data_dependent_output) || op.hasTag(Tag::dynamic_output_shape) ||
         untagged.contains(name);
}

}  // namespace emulated
