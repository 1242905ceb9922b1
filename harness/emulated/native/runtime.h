// What torch asks of CUDA's runtime: devices, streams, events and random generators.
#pragma once
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>
#include <ATen/detail/CUDAHooksInterface.h>

#include "tasks.h"

namespace emulated {

inline int device_count() {
  const char* visible = getenv("CUDA_VISIBLE_DEVICES");
  if (!visible || !*visible) return 8;
  return std::min<int>(1 + std::count(visible, visible + strlen(visible), ','), MOST_DEVICES);
}

// As in torch, streams are handed out in turn from pools, so a clock's size has a limit. Those for
// the program are far more than torch's 32, since two that coincide hide the races between them.
// NCCL's streams have negative ids.
constexpr int PROGRAM_STREAMS = 1024, CALLBACK_STREAMS = 32;
inline std::array<Place, PROGRAM_STREAMS + 1> stream_origins;

inline DeviceIndex index_of(Device device) {
  return device.has_index() ? device.index() : current_device;
}

struct Event {
  Clock awaited;
  Questions questions;
  std::chrono::steady_clock::time_point recorded;
};

// No `override` here or in the hooks: torch's releases differ in which of these they ask for.
struct Runtime : c10::impl::NoOpDeviceGuardImpl<kCUDA> {
  Device getDevice() const { return {kCUDA, current_device}; }
  void setDevice(Device device) const {
    if (index_of(device) == current_device) return;
    TORCH_CHECK(device.index() < device_count(), "CUDA error: invalid device ordinal");
    current_device = device.index();
  }
  void uncheckedSetDevice(Device device) const noexcept { current_device = index_of(device); }
  Device exchangeDevice(Device device) const {
    Device before = getDevice();
    setDevice(device);
    return before;
  }
  DeviceIndex deviceCount() const noexcept { return device_count(); }

  static Stream stream(Device device, StreamId id) {
    return Stream(Stream::UNSAFE, {kCUDA, index_of(device)}, id);
  }
  Stream getStream(Device device) const noexcept {
    return stream(device, current_streams[index_of(device)]);
  }
  Stream getDefaultStream(Device device) const { return stream(device, 0); }
  Stream getNewStream(Device device, int) const {
    static std::atomic<uint64_t> made{0};
    const StreamId id = 1 + made++ % PROGRAM_STREAMS;
    stream_origins[id] = Call::here("").place;
    return stream(device, id);
  }
  Stream getStreamFromGlobalPool(Device device, bool) const {  // for a future's callback
    static std::atomic<uint64_t> made{0};
    return stream(device, 1 + PROGRAM_STREAMS + made++ % CALLBACK_STREAMS);
  }
  Stream exchangeStream(Stream next) const noexcept {
    return stream(next.device(), std::exchange(current_streams[next.device_index()], next.id()));
  }
  bool queryStream(const Stream& asked) const {
    static std::array<Questions, 1 + PROGRAM_STREAMS + CALLBACK_STREAMS> questions;
    return has_finished(outstanding(asked), questions[asked.id()]);
  }
  bool isStreamCapturing(const Stream& asked) const { return is_capturing(asked); }
  void synchronizeStream(const Stream& awaited) const { host_waits(outstanding(awaited)); }
  void synchronizeDevice(const DeviceIndex index) const {
    host_waits(outstanding_on_device(index < 0 ? current_device : index));
  }
  void recordDataPtrOnStream(const DataPtr& memory, const Stream& user) const {
    record_stream(memory.get(), user);
  }

  static Event& event_at(void* handle) { return *static_cast<Event*>(handle); }
  void record(void** handle, const Stream& on, const DeviceIndex, const c10::EventFlag) const {
    if (!*handle) *handle = new Event;
    Event& event = event_at(*handle);
    event.recorded = std::chrono::steady_clock::now();
    if (is_watched()) event.awaited = outstanding(on), event.questions = {};
  }
  // This counts even if it is unwatched: a reader may use up an event that the engine would need.
  void block(void* handle, const Stream& waiting) const {
    stream_waits(waiting, event_at(handle).awaited);
  }
  bool queryEvent(void* handle) const {
    return has_finished(event_at(handle).awaited, event_at(handle).questions);
  }
  void synchronizeEvent(void* handle) const { host_waits(event_at(handle).awaited); }
  void destroyEvent(void* handle, const DeviceIndex) const noexcept { delete &event_at(handle); }
  double elapsedTime(void* start, void* end, const DeviceIndex) const {
    return std::chrono::duration<double, std::milli>(
               event_at(end).recorded - event_at(start).recorded)
        .count();
  }
};

// A seed and an offset, as CUDA's generator is: DTensor and checkpoints read and write the two.
struct SeedAndOffset : c10::GeneratorImpl {
  struct State {
    uint64_t seed = c10::default_rng_seed_val, offset = 0;
  };
  std::shared_ptr<State> state;  // which the `graphsafe` calls share between generators

  explicit SeedAndOffset(DeviceIndex index, std::shared_ptr<State> state = std::make_shared<State>())
      : GeneratorImpl({kCUDA, index}, DispatchKeySet(DispatchKey::CUDA)), state(state) {}
  void set_current_seed(uint64_t seed) override { *state = {seed, 0}; }
  uint64_t current_seed() const override { return state->seed; }
  void set_offset(uint64_t offset) override { state->offset = offset; }
  uint64_t get_offset() const override { return state->offset; }
  uint64_t seed() override {
    set_current_seed(c10::detail::getNonDeterministicRandom(true));
    return state->seed;
  }
  void set_state(const TensorImpl& bytes) override {
    at::detail::check_rng_state(bytes);
    TORCH_CHECK(bytes.numel() == sizeof(State), "RNG state is wrong size");
    memcpy(static_cast<void*>(state.get()), bytes.data(), sizeof(State));
  }
  c10::intrusive_ptr<TensorImpl> get_state() const override {
    auto bytes = at::detail::empty_cpu({sizeof(State)}, kByte);
    memcpy(bytes.data_ptr(), state.get(), sizeof(State));
    return bytes.getIntrusivePtr();
  }
  void graphsafe_set_state(const c10::intrusive_ptr<GeneratorImpl>& other) override {
    TORCH_CHECK(other->device().is_cuda(), "Expected a CUDA Generator");
    state = static_cast<SeedAndOffset&>(*other).state;
  }
  c10::intrusive_ptr<GeneratorImpl> graphsafe_get_state() const override {
    return c10::make_intrusive<SeedAndOffset>(device().index(), state);
  }
  GeneratorImpl* clone_impl() const override {
    return new SeedAndOffset(device().index(), std::make_shared<State>(*state));
  }
};

inline const Generator& default_generator(DeviceIndex index) {
  static auto& generators = *new std::vector<Generator>([] {
    std::vector<Generator> each;
    while (each.size() < MOST_DEVICES) each.push_back(make_generator<SeedAndOffset>(each.size()));
    return each;
  }());
  return generators[index < 0 ? current_device : index];
}

struct Hooks : CUDAHooksInterface {
  void init() const {}
  void initCUDA() const {}
  bool hasCUDA() const { return true; }
  bool isBuilt() const { return true; }
  bool isAvailable() const { return true; }
  bool hasPrimaryContext(DeviceIndex index) const { return index == emulated::current_device; }
  DeviceIndex deviceCount() const { return device_count(); }
  int getNumGPUs() const { return device_count(); }
  DeviceIndex getCurrentDevice() const { return emulated::current_device; }
  DeviceIndex current_device() const { return emulated::current_device; }
  Device getDeviceFromPtr(void*) const { return {kCUDA, emulated::current_device}; }
  void deviceSynchronize(DeviceIndex index) const { Runtime().synchronizeDevice(index); }
  std::string showConfig() const { return "  - emulated GPUs\n"; }
  const Generator& getDefaultGenerator(DeviceIndex index) const { return default_generator(index); }
  const Generator& getDefaultCUDAGenerator(DeviceIndex index) const {
    return default_generator(index);
  }
  Generator getNewGenerator(DeviceIndex index) const {
    return make_generator<SeedAndOffset>(index);
  }
  Allocator* getCUDADeviceAllocator() const { return &device_memory; }
  Allocator* getPinnedMemoryAllocator() const { return &pinned_memory; }
  bool isPinnedPtr(const void* block) const { return is_pinned_address(block); }
};

inline void replace_runtime() {
  c10::impl::DeviceGuardImplRegistrar(kCUDA, new Runtime);
  c10::SetAllocator(kCUDA, &device_memory, /*priority=*/UINT8_MAX);
  // torch makes its hooks once, as it is imported, and keeps them. So ours take their very place.
  static_assert(sizeof(Hooks) == sizeof(CUDAHooksInterface));
  new (const_cast<CUDAHooksInterface*>(&at::detail::getCUDAHooks())) Hooks;
}

}  // namespace emulated
