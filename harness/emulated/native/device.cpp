// Puts the emulated devices in CUDA's place, in a CPU or a CUDA build of torch.
#include <torch/csrc/distributed/c10d/Types.hpp>
#include <torch/csrc/distributed/c10d/reducer_timer.hpp>
#include <torch/library.h>

#include "kernels.h"

namespace emulated {
using torch::CppFunction;
using Key = DispatchKey;

template <c10::KernelFunction::BoxedKernelFunction* kernel>
CppFunction boxed() {
  return CppFunction::makeFromBoxedFunction<kernel>();
}

bool only_lays_out(const c10::FunctionSchema& schema) {
  const auto* alias = schema.returns().empty() ? nullptr : schema.returns()[0].alias_info();
  const std::string& name = schema.name();
  return (alias && !alias->isWrite()) || name == "aten::set_" || name == "aten::is_set_to";
}

void replace_kernel(const OperatorHandle& op) {
  const auto& schema = op.schema();
  auto has = [&](Key key) { return op.hasKernelForDispatchKey(key); };
  auto serve = [&](Key key, CppFunction kernel) {
    std::string space(*schema.operator_name().getNamespace());
    auto* library = new torch::Library(torch::Library::IMPL, space, key, __FILE__, __LINE__);
    library->impl(toString(schema.operator_name()).c_str(), std::move(kernel));
  };
  if (has(Key::CPU)) {
    serve(Key::CUDA, only_lays_out(schema) ? boxed<as_for_cpu>() : boxed<through_host>());
  } else if (has(Key::CUDA)) {
    bool is_composite = op.hasComputedKernelForDispatchKey(Key::CPU);
    serve(Key::CUDA, is_composite ? boxed<as_for_cpu>() : boxed<cannot_run>());
    if (has(Key::CompositeImplicitAutograd))  // its own derivative is another CUDA kernel
      serve(Key::AutogradCUDA, boxed<decomposed>());
  }
}

void replace_kernels() {
  auto& dispatcher = c10::Dispatcher::singleton();
  for (const auto& name : dispatcher.getAllOpNames())
    if (auto op = dispatcher.findSchema(name); op && name.getNamespace() != "c10d")
      replace_kernel(*op);
  // For the ops that a CPU build has no kernel of, and those of libraries yet to be loaded.
  (new torch::Library(torch::Library::IMPL, "_", Key::CUDA, __FILE__, __LINE__))
      ->fallback(boxed<if_the_cpu_can>());

  auto& aten = *new torch::Library(torch::Library::IMPL, "aten", Key::CUDA, __FILE__, __LINE__);
  aten.impl("empty.memory_format", emulated::empty);
  aten.impl("empty_strided", emulated::empty_strided);
  aten.impl("resize_", resize);
  aten.impl("set_", set_empty);
  aten.impl("set_.source_Storage_storage_offset", set_storage);
  aten.impl("copy_", emulated::copy);
  aten.impl("record_stream", [](Tensor&, Stream) {});
  for (std::string name : {"_softmax", "_log_softmax"}) {
    aten.impl(name.c_str(), boxed<emulated::softmax>());
    aten.impl((name + "_backward_data").c_str(), boxed<softmax_backward>());
  }
  // These pick their kernel by the device, past the dispatcher.
  aten.impl("convolution", boxed<through_host>());
  aten.impl("convolution_backward", boxed<through_host>());
}

// DDP times its steps, on a GPU with CUDA's events.
struct NoTimer : c10d::Timer {
  Maybe<int64_t> measureDifference(Event, Event) override { return {}; }
};

double premultiplier(c10::intrusive_ptr<c10d::ReduceOp> op) {
  auto& given = static_cast<c10d::NCCLPreMulSumSupplement&>(*op->supplement_);
  return given.tensor_factor.defined() ? given.tensor_factor.item<double>() : given.double_factor;
}

TORCH_LIBRARY(emulated, library) {
  library.def("on_host", on_host);
  library.def("default_generator", [](int64_t index) { return default_generator(index); });
  library.def("reduction", [](c10::intrusive_ptr<c10d::ReduceOp> op) { return int64_t(op->op_); });
  library.def("premultiplier", premultiplier);
}

}  // namespace emulated

extern "C" {
using namespace emulated;

void switch_on() {
  struct : c10::WarningHandler {
    void process(const c10::Warning&) override {}
  } deaf;
  c10::WarningUtils::WarningHandlerGuard to_overridden_kernels(&deaf);
  replace_runtime();
  replace_kernels();
  auto timer = [](Device) -> std::unique_ptr<c10d::Timer> { return std::make_unique<NoTimer>(); };
  c10d::TimerRegistry()->Register(kCUDA, timer, c10::REGISTRY_PREFERRED);
}

int count_devices() { return device_count(); }
int get_device() { return current_device; }
void set_device(int index) { current_device = index; }
int new_stream() { return ++newest_stream; }
int get_stream(int index) { return current_streams[index]; }
void set_stream(int index, int stream) { current_streams[index] = stream; }
int64_t bytes_in_use(int index) { return usage[index].bytes; }
int64_t peak_bytes(int index) { return usage[index].peak; }
void reset_peak(int index) { usage[index].peak = usage[index].bytes.load(); }
void resize_device_storage(c10::StorageImpl* storage, size_t bytes) {
  resize_storage(*storage, bytes);
}
}
