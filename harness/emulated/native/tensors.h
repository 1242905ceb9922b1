// Making and resizing tensors on a device, and seeing them as the CPU's.
#pragma once
#include <ATen/Context.h>
#include <ATen/MemoryOverlap.h>
#include <ATen/native/TensorFactories.h>

#include "runtime.h"

namespace emulated {

template <class T>
using Maybe = std::optional<T>;

template <class Change>
void change_tensors(IValue& value, const Change& change) {
  if (value.isTensor() && value.toTensor().defined()) {
    value = change(value.toTensor());
  } else if (value.isList() && !value.isIntList()) {
    c10::impl::GenericList changed(value.toList().elementType());
    for (IValue item : value.toListRef()) {
      change_tensors(item, change);
      changed.push_back(std::move(item));
    }
    value = std::move(changed);
  }
}

inline size_t bytes_spanned(const Tensor& t) {
  return at::detail::computeStorageNbytes(t.sizes(), t.strides(), t.itemsize(), t.storage_offset());
}

inline Tensor laid_out_as(const Tensor& t, Storage storage, DispatchKey key) {
  auto twin =
      at::detail::make_tensor<TensorImpl>(std::move(storage), DispatchKeySet(key), t.dtype());
  twin.unsafeGetTensorImpl()->set_sizes_and_strides(t.sizes(), t.strides(), t.storage_offset());
  twin._set_conj(t.is_conj());
  twin._set_neg(t.is_neg());
  return twin;
}

// The same memory as a plain CPU tensor. It keeps the memory alive, but not the program's block.
inline Tensor on_host(const Tensor& t) {
  if (!t.is_cuda() && !is_pinned(t)) return t;
  const Storage& storage = t.storage();
  TORCH_CHECK(
      !t.numel() || bytes_spanned(t) <= storage.nbytes(),
      "CUDA error: an illegal memory access was encountered: the tensor's storage has been freed");
  auto* kept = new std::shared_ptr<DataPtr>;
  if (std::lock_guard held(state_lock); Block* block = block_at(storage.data()))
    *kept = block->memory;
  auto release = [](void* kept) { delete static_cast<std::shared_ptr<DataPtr>*>(kept); };
  DataPtr memory(const_cast<void*>(storage.data()), kept, release, kCPU);
  auto* resizer = c10::GetDefaultCPUAllocator();
  Storage alias(Storage::use_byte_size_t(), storage.nbytes(), std::move(memory), resizer, true);
  return laid_out_as(t, std::move(alias), DispatchKey::CPU);
}

inline Tensor unwritten(TensorBase base) {
  Tensor t(std::move(base));
  auto& settings = globalContext();
  if (settings.deterministicAlgorithms() && settings.deterministicFillUninitializedMemory()) {
    Tensor host = on_host(t);
    native::fill_empty_deterministic_(host);
  }
  return t;
}

inline Tensor empty(
    IntArrayRef sizes, Maybe<ScalarType> dtype, Maybe<Layout>, Maybe<Device> device,
    Maybe<bool> pinned, Maybe<MemoryFormat> format) {
  TORCH_CHECK(!pinned.value_or(false), "Only dense CPU tensors can be pinned");
  c10::DeviceGuard there(device.value_or(kCUDA));
  DispatchKeySet keys(DispatchKey::CUDA);
  return unwritten(
      at::detail::empty_generic(sizes, &device_memory, keys, c10::dtype_or_default(dtype), format));
}

inline Tensor empty_strided(
    IntArrayRef sizes, IntArrayRef strides, Maybe<ScalarType> dtype, Maybe<Layout>,
    Maybe<Device> device, Maybe<bool> pinned) {
  TORCH_CHECK(!pinned.value_or(false), "Only dense CPU tensors can be pinned");
  c10::DeviceGuard there(device.value_or(kCUDA));
  DispatchKeySet keys(DispatchKey::CUDA);
  return unwritten(
      at::detail::empty_strided_generic(
          sizes, strides, &device_memory, keys, c10::dtype_or_default(dtype)));
}

inline void resize_storage(c10::StorageImpl& storage, size_t bytes) {
  c10::DeviceGuard there(storage.device());
  DataPtr fresh = device_memory.allocate(bytes);
  if (size_t kept = std::min(bytes, storage.nbytes())) {
    Launch launch("resize_", storage.device().index());
    TORCH_CHECK_NOT_IMPLEMENTED(
        !is_capturing(launch.stream()),
        "emulated GPUs cannot capture the resizing of a storage that is not empty");
    launch.add({int64_t(storage.data()), int64_t(kept)}, false, &storage);
    launch.add({int64_t(fresh.get()), int64_t(kept)}, true, &storage);
    launch.wait_for_memory(Patience::TO_THE_END);
    launch.note();
    memcpy(fresh.get(), storage.data(), kept);
  }
  if (std::lock_guard held(state_lock); Block* block = block_at(storage.data()))
    block->history.held_for.clear();
  storage.set_data_ptr_noswap(std::move(fresh));
  storage.set_nbytes(bytes);
}

inline void grow_to_fit(const Tensor& t) {
  if (t.numel() && bytes_spanned(t) > t.storage().nbytes())
    resize_storage(*t.storage().unsafeGetStorageImpl(), bytes_spanned(t));
}

inline const Tensor& resize(const Tensor& t, IntArrayRef sizes, Maybe<MemoryFormat> format) {
  if (t.sizes() != sizes) t.unsafeGetTensorImpl()->set_sizes_contiguous(sizes);
  if (format) t.unsafeGetTensorImpl()->empty_tensor_restride(*format);
  grow_to_fit(t);
  return t;
}

inline Tensor& set_storage(
    Tensor& t, Storage storage, int64_t offset, IntArrayRef sizes, IntArrayRef strides) {
  TORCH_CHECK(
      storage.device() == t.device(), "Attempted to set the storage of a tensor on device \"",
      t.device(), "\" to a storage on different device \"", storage.device(), "\"");
  auto* impl = t.unsafeGetTensorImpl();
  impl->set_storage_keep_dtype(std::move(storage));
  impl->set_storage_offset(offset);
  strides.empty() ? impl->set_sizes_contiguous(sizes) : impl->set_sizes_and_strides(sizes, strides);
  grow_to_fit(t);
  return t;
}

inline Tensor& set_empty(Tensor& t) {
  c10::DeviceGuard there(t.device());
  return set_storage(t, Storage(Storage::use_byte_size_t(), 0, &device_memory, true), 0, {0}, {});
}

// A CPU kernel's result on the current device. It keeps its memory if nothing else can see that.
inline Tensor from_host(const Tensor& host) {
  auto& storage = *host.storage().unsafeGetStorageImpl();
  if (host.storage().use_count() == 1 && storage.data_ptr().get_context() == storage.data()) {
    size_t bytes = storage.nbytes();
    DataPtr memory =
        as_block(storage.set_data_ptr({nullptr, kCPU}), bytes, {kCUDA, current_device});
    Storage moved(Storage::use_byte_size_t(), bytes, std::move(memory), &device_memory, true);
    return laid_out_as(host, std::move(moved), DispatchKey::CUDA);
  }
  const Tensor laid_out = has_internal_overlap(host) == MemOverlap::Yes ? host.contiguous() : host;
  Tensor t = emulated::empty_strided(
      laid_out.sizes(), laid_out.strides(), host.scalar_type(), {}, {}, {});
  on_host(t).copy_(host);
  return t;
}

}  // namespace emulated
