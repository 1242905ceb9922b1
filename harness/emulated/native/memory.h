// The devices' memory and pinned memory, both of which lie in the host's.
#pragma once
#include <c10/core/CPUAllocator.h>
#include <c10/core/DeviceGuard.h>

#include "races.h"

namespace emulated {

// These two are as in memory_api.py, and change under `state_lock`.
struct Statistic {
  int64_t current, peak, allocated, freed;

  void add(int64_t change) {
    peak = std::max(peak, current += change);
    (change > 0 ? allocated : freed) += std::abs(change);
  }
};
struct Usage {
  enum Pool { ALL, SMALL, LARGE };
  Statistic bytes[3], blocks[3];  // by pool

  void add(int64_t size, int sign) {
    for (Pool pool : {ALL, size <= 1 << 20 ? SMALL : LARGE})
      bytes[pool].add(sign * size), blocks[pool].add(sign);
  }
};
inline std::array<Usage, 1 + MOST_DEVICES> usage;
inline Usage& usage_of(int index) { return usage[1 + index]; }  // pinned memory's index is -1

// A copy from pinned memory to a device that the host has not waited for.
struct Upload {
  Access read;
  size_t hash;  // of what it read
};

// One allocation. To the program it ends with this object, but a task may still hold the `memory`.
struct Block {
  std::shared_ptr<DataPtr> memory;
  int64_t bytes;
  Device device;  // the CPU, if it is pinned
  History history;
  std::map<Footprint, Upload> uploads;
};

inline auto& blocks = *new std::map<int64_t, Block*>;  // by address
inline auto& pinned_in_use = *new std::set<Block*>;    // by a stream

// Called under `state_lock`. A slice of a storage begins inside its block.
inline Block* block_at(const void* address) {
  auto next = blocks.upper_bound(int64_t(address));
  if (next == blocks.begin()) return nullptr;
  auto [begin, block] = *--next;
  return int64_t(address) < begin + block->bytes ? block : nullptr;
}

inline void note_pinned_free(Block& block);  // in pinned.h

inline void free_block(void* context) {
  std::unique_ptr<Block> block(static_cast<Block*>(context));
  {
    std::lock_guard held(state_lock);
    blocks.erase(int64_t(block->memory->get()));
    pinned_in_use.erase(block.get());
    usage_of(block->device.index()).add(block->bytes, -1);
  }
  if (block->device.is_cpu()) return note_pinned_free(*block);
  if (notes_accesses()) note_free(block->history);
}

// Makes host memory the device's, without a copy.
inline DataPtr as_block(DataPtr host, int64_t bytes, Device device, Call allocation = {}) {
  if (!bytes) return {nullptr, device};
  auto* block = new Block{std::make_shared<DataPtr>(std::move(host)), bytes, device};
  std::lock_guard held(state_lock);
  blocks[int64_t(block->memory->get())] = block;
  usage_of(device.index()).add(bytes, 1);
  if (device.is_cuda()) {
    block->history.allocation = {{current_stream(device.index())}, allocation};
    if (notes_accesses()) note_allocation(block->history);
  }
  return {block->memory->get(), block, free_block, device};
}

struct Memory : Allocator {
  const bool is_pinned;

  explicit Memory(bool is_pinned) : is_pinned(is_pinned) {}
  DataPtr allocate(size_t bytes) override {
    DataPtr host = c10::GetDefaultCPUAllocator()->allocate(bytes);
    if (is_pinned) return as_block(std::move(host), bytes, kCPU);
    Call call = notes_accesses() ? Call::here("allocation") : Call();
    return as_block(std::move(host), bytes, Device(kCUDA, current_device), call);
  }
  void copy_data(void* to, const void* from, size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }
};
inline auto& device_memory = *new Memory(false);
inline auto& pinned_memory = *new Memory(true);

inline bool is_pinned_address(const void* address) {
  std::lock_guard held(state_lock);
  Block* block = block_at(address);
  return block && block->device.is_cpu();
}

inline bool is_pinned(const Tensor& t) {
  return t.is_cpu() && t.has_storage() &&
         t.storage().unsafeGetStorageImpl()->allocator() == &pinned_memory;
}

// Has the block outlast the work that `stream` has been given by the time it is freed.
inline void protect(const void* address, StreamKey stream, std::set<StreamKey> History::* way) {
  std::lock_guard held(state_lock);
  if (Block* block = block_at(address)) (block->history.*way).insert(stream);
}

inline void record_stream(const void* address, StreamKey stream) {
  if (notes_accesses()) protect(address, stream, &History::recorded);
}

}  // namespace emulated
