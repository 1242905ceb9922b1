// The devices' memory and pinned memory, both of which lie in the host's.
#pragma once
#include <ATen/core/Tensor.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/DeviceGuard.h>

#include <array>
#include <atomic>
#include <mutex>
#include <set>

namespace emulated {
using namespace at;

constexpr int MOST_DEVICES = 127;  // all that a DeviceIndex can name
inline thread_local DeviceIndex current_device = 0;

struct Usage {
  std::atomic<int64_t> bytes{0}, peak{0};
};
inline std::array<Usage, MOST_DEVICES> usage;

// Makes host memory the current device's, without a copy.
inline DataPtr on_device(DataPtr host, size_t bytes) {
  struct Block {
    DataPtr host;
    int64_t bytes;
    Usage& usage;
  };
  auto* block = new Block{std::move(host), int64_t(bytes), usage[current_device]};
  block->usage.peak = std::max(block->usage.peak.load(), block->usage.bytes += block->bytes);
  auto release = [](void* context) {
    std::unique_ptr<Block> block(static_cast<Block*>(context));
    block->usage.bytes -= block->bytes;
  };
  return {block->host.get(), block, release, Device(kCUDA, current_device)};
}

struct DeviceMemory : Allocator {
  DataPtr allocate(size_t bytes) override {
    return on_device(c10::GetDefaultCPUAllocator()->allocate(bytes), bytes);
  }
  void copy_data(void* to, const void* from, size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }
};

struct PinnedMemory : Allocator {
  std::mutex lock;
  std::set<const void*> blocks;

  DataPtr allocate(size_t bytes) override;
  void copy_data(void* to, const void* from, size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }
  bool holds(const void* block) {
    std::lock_guard held(lock);
    return blocks.count(block);
  }
};

// Never destroyed, here and elsewhere: tensors are still freed while the process exits.
inline auto& device_memory = *new DeviceMemory;
inline auto& pinned_memory = *new PinnedMemory;

inline DataPtr PinnedMemory::allocate(size_t bytes) {
  auto release = [](void* block) {
    std::lock_guard held(pinned_memory.lock);
    pinned_memory.blocks.erase(block);
    c10::GetDefaultCPUAllocator()->raw_deallocate(block);
  };
  void* block = c10::GetDefaultCPUAllocator()->raw_allocate(bytes);
  std::lock_guard held(lock);
  if (block) blocks.insert(block);
  return {block, block, release, kCPU};
}

inline void resize_storage(c10::StorageImpl& storage, size_t bytes) {
  c10::DeviceGuard there(storage.device());
  DataPtr fresh = device_memory.allocate(bytes);
  if (size_t kept = std::min(bytes, storage.nbytes())) memcpy(fresh.get(), storage.data(), kept);
  storage.set_data_ptr_noswap(std::move(fresh));
  storage.set_nbytes(bytes);
}

}  // namespace emulated
