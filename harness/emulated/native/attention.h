// Lets torch's own scaled_dot_product_attention ask which fused kernel a GPU would take.
#pragma once
#include <ATen/native/transformers/attention.h>

#include "host_kernels.h"

namespace emulated {

// operators/attention_choice.py answers. The tensors may be fake ones or DTensors.
inline int64_t choose_attention(
    const Tensor& query, const Tensor& key, const Tensor& value, const Maybe<Tensor>& mask,
    double dropout, bool is_causal, Maybe<double> scale, bool enable_gqa) {
  static const auto op =
      c10::Dispatcher::singleton().findSchemaOrThrow("emulated_host::_fused_sdp_choice", "");
  Stack stack{query, key, value, mask, dropout, is_causal, scale, enable_gqa};
  run_python_kernel(op, &stack);
  return stack.back().toInt();
}

inline void replace_attention_choice() {
  at::native::_fused_sdp_choice_stub.set_cuda_dispatch_ptr(choose_attention);
}

}  // namespace emulated
