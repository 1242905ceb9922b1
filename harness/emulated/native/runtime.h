// What torch asks of CUDA's runtime: devices, streams, events and random generators.
#pragma once
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>
#include <ATen/detail/CUDAHooksInterface.h>

#include "memory.h"

namespace emulated {

inline int device_count() {
  const char* visible = getenv("CUDA_VISIBLE_DEVICES");
  if (!visible || !*visible) return 8;
  return std::min<int>(1 + std::count(visible, visible + strlen(visible), ','), MOST_DEVICES);
}

inline thread_local std::array<StreamId, MOST_DEVICES> current_streams{};
inline std::atomic<StreamId> newest_stream{0};

inline DeviceIndex index_of(Device device) {
  return device.has_index() ? device.index() : current_device;
}

// Streams can be told apart, but work is done when it is issued, so nothing is ever waited for.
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
  Stream getNewStream(Device device, int) const { return stream(device, ++newest_stream); }
  Stream getStreamFromGlobalPool(Device device, bool) const { return getNewStream(device, 0); }
  Stream exchangeStream(Stream next) const noexcept {
    return stream(next.device(), std::exchange(current_streams[next.device_index()], next.id()));
  }
  void record(void**, const Stream&, const DeviceIndex, const c10::EventFlag) const {}
  void block(void*, const Stream&) const {}
  bool queryEvent(void*) const { return true; }
  void synchronizeEvent(void*) const {}
  void synchronizeDevice(const DeviceIndex) const {}
  double elapsedTime(void*, void*, const DeviceIndex) const { return 1; }
};

// A seed and an offset, as CUDA's generator is: DTensor and checkpoints read and write the two.
struct SeedAndOffset : c10::GeneratorImpl {
  uint64_t state[2] = {c10::default_rng_seed_val, 0};

  explicit SeedAndOffset(DeviceIndex index)
      : GeneratorImpl({kCUDA, index}, DispatchKeySet(DispatchKey::CUDA)) {}
  void set_current_seed(uint64_t seed) override { state[0] = seed, state[1] = 0; }
  uint64_t current_seed() const override { return state[0]; }
  void set_offset(uint64_t offset) override { state[1] = offset; }
  uint64_t get_offset() const override { return state[1]; }
  uint64_t seed() override {
    set_current_seed(c10::detail::getNonDeterministicRandom(true));
    return state[0];
  }
  void set_state(const TensorImpl& bytes) override {
    at::detail::check_rng_state(bytes);
    TORCH_CHECK(bytes.numel() == sizeof state, "RNG state is wrong size");
    memcpy(state, bytes.data(), sizeof state);
  }
  c10::intrusive_ptr<TensorImpl> get_state() const override {
    auto bytes = at::detail::empty_cpu({sizeof state}, kByte);
    memcpy(bytes.data_ptr(), state, sizeof state);
    return bytes.getIntrusivePtr();
  }
  GeneratorImpl* clone_impl() const override {
    auto* twin = new SeedAndOffset(device().index());
    memcpy(twin->state, state, sizeof state);
    return twin;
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
  void deviceSynchronize(DeviceIndex) const {}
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
  bool isPinnedPtr(const void* block) const { return pinned_memory.holds(block); }
};

inline void replace_runtime() {
  c10::impl::DeviceGuardImplRegistrar(kCUDA, new Runtime);
  c10::SetAllocator(kCUDA, &device_memory, /*priority=*/UINT8_MAX);
  // torch makes its hooks once, as it is imported, and keeps them. So ours take their very place.
  static_assert(sizeof(Hooks) == sizeof(CUDAHooksInterface));
  new (const_cast<CUDAHooksInterface*>(&at::detail::getCUDAHooks())) Hooks;
}

}  // namespace emulated
