// Puts the emulated devices in CUDA's place, in a CPU or a CUDA build of torch.
#include <torch/library.h>
#include <torch/csrc/distributed/c10d/Types.hpp>
#include <torch/csrc/distributed/c10d/reducer_timer.hpp>

#include "attention.h"
#include "copies.h"
#include "kernels.h"
#include "work.h"

namespace emulated {
using torch::CppFunction;
using Key = DispatchKey;

template <c10::KernelFunction::BoxedKernelFunction* kernel>
CppFunction boxed() {
  return CppFunction::makeFromBoxedFunction<kernel>();
}

constexpr Key kKeysOfOtherTensors[] = {
    Key::SparseCUDA, Key::SparseCsrCUDA, Key::NestedTensorCUDA, Key::QuantizedCUDA};

void replace_kernel(const OperatorHandle& op) {
  const auto& schema = op.schema();
  auto has = [&](Key key) { return op.hasKernelForDispatchKey(key); };
  auto serve = [&](Key key, CppFunction kernel) {
    std::string space(*schema.operator_name().getNamespace());
    auto* library = new torch::Library(torch::Library::IMPL, space, key, __FILE__, __LINE__);
    library->impl(toString(schema.operator_name()).c_str(), std::move(kernel));
  };
  for (Key key : kKeysOfOtherTensors)
    if (has(key)) serve(key, CppFunction::makeFromBoxedFunction<no_such_tensors>());
  if (python_kernel_of(schema)) {
    serve(Key::CUDA, boxed<through_host>());
  } else if (has(Key::CPU)) {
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
  for (Key key : kKeysOfOtherTensors)
    (new torch::Library(torch::Library::IMPL, "_", key, __FILE__, __LINE__))
        ->fallback(CppFunction::makeFromBoxedFunction<no_such_tensors>());

  auto& aten = *new torch::Library(torch::Library::IMPL, "aten", Key::CUDA, __FILE__, __LINE__);
  aten.impl("empty.memory_format", emulated::empty);
  aten.impl("empty_strided", emulated::empty_strided);
  aten.impl("resize_", resize);
  aten.impl("set_", set_empty);
  aten.impl("set_.source_Storage_storage_offset", set_storage);
  aten.impl("copy_", emulated::copy);
  aten.impl("fill_.Tensor", boxed<fill_from_tensor>());
  aten.impl(
      "record_stream", [](Tensor& t, Stream user) { record_stream(t.storage().data(), user); });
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

Tensor premultiplier(c10::intrusive_ptr<c10d::ReduceOp> op) {
  auto& given = static_cast<c10d::NCCLPreMulSumSupplement&>(*op->supplement_);
  return given.tensor_factor.defined() ? given.tensor_factor
                                       : scalar_tensor(given.double_factor, kDouble);
}

Launch noted_launch(std::string op, StreamKey stream, TensorList reads, TensorList writes) {
  Launch launch(op, stream);
  for (const Tensor& t : writes) launch.add(t, true);  // first, as a race is told once
  for (const Tensor& t : reads) launch.add(t, false);
  launch.note();
  return launch;
}

TORCH_LIBRARY(emulated, library) {
  // tasks.py has the kernels of these two.
  library.def("wait_for(int[] tasks, int patience, float seconds) -> bool");
  library.def("run_later(str op, int[] task_and_earlier) -> ()");
  library.def("refuse(str kernel) -> ()");  // by operators/unserved.py
  // These may throw, which a plain function below cannot.
  library.def("synchronize", [](int64_t device) { Runtime().synchronizeDevice(device); });
  library.def("resize_storage", [](int64_t storage, int64_t bytes) {
    resize_storage(*reinterpret_cast<c10::StorageImpl*>(storage), bytes);
  });
  library.def("add_task", [](std::string op, Stream stream, TensorList reads, TensorList writes) {
    return noted_launch(op, stream, reads, writes).as_task();
  });
  library.def("note_kernel", [](std::string op, TensorList reads, TensorList writes) {
    // The caller goes on to use the memory, perhaps through its address.
    noted_launch(op, current_stream(current_device), reads, writes)
        .wait_for_memory(Patience::TO_THE_END);
  });
  library.def("replay_python(int graph, int index) -> ()");  // by graphs.py
  library.def("begin_capture", begin_capture);
  library.def("end_capture", end_capture);
  library.def("capture_python", capture_python);
  library.def("replay", replay);
  library.def("run_kernel", run_kernel);
  library.def("new_work", new_work);
  library.def("host_used", [](Tensor t, std::string op) { host_uses(t, op, false, true); });
  library.def("on_host", on_host);
  library.def("default_generator", [](int64_t index) { return default_generator(index); });
  library.def("reduction", [](c10::intrusive_ptr<c10d::ReduceOp> op) { return int64_t(op->op_); });
  library.def("premultiplier", premultiplier);
}

}  // namespace emulated

extern "C" {
using namespace emulated;

void switch_on() {
  pthread_atfork(
      [] { state_lock.lock(); }, [] { state_lock.unlock(); }, [] { state_lock.unlock(); });
  struct : c10::WarningHandler {
    void process(const c10::Warning&) override {}
  } deaf;
  c10::WarningUtils::WarningHandlerGuard to_overridden_kernels(&deaf);
  replace_runtime();
  replace_kernels();
  replace_attention_choice();
  auto timer = [](Device) -> std::unique_ptr<c10d::Timer> { return std::make_unique<NoTimer>(); };
  c10d::TimerRegistry()->Register(kCUDA, timer, c10::REGISTRY_PREFERRED);
}

int count_devices() { return device_count(); }
int get_device() { return current_device; }
void set_device(int index) { current_device = index; }
int new_stream() { return Runtime().getNewStream(kCUDA, 0).id(); }
int get_stream(int index) { return current_streams[index]; }
void set_stream(int index, int stream) { current_streams[index] = stream; }
Usage* memory_usage(int index) { return &usage_of(index); }
int is_current_stream_capturing() { return is_capturing(current_stream(current_device)); }
void forget_graph(int id) { graphs.erase(id); }
void end_task(int64_t task) { forget_task(task); }
void caller(Place* place) { *place = Call::here("").place; }
const Place* origin_of_stream(int id) {
  return id <= PROGRAM_STREAMS ? &stream_origins[id] : nullptr;
}
void add_frame_rule(const char* part, bool is_passed_over) {
  frame_rules.emplace_back(part, is_passed_over);
}
void report_races_to(decltype(tell_python) callback) { tell_python = callback; }
void detect_races(bool detects) { detects_races = detects; }
bool watches() { return is_watched(); }
bool watch_thread(bool watched) { return std::exchange(thread_is_watched, watched); }
bool watch_process(bool watched) { return process_is_watched.exchange(watched); }
void forget_reports() {
  std::lock_guard held(state_lock);
  reported.clear();
}
}
