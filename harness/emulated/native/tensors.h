// Making, resizing and copying tensors on a device, and seeing them as the CPU's.
#pragma once
#include <ATen/Context.h>
#include <ATen/native/TensorFactories.h>

#include "runtime.h"

namespace emulated {

template <class T>
using Maybe = std::optional<T>;

inline size_t bytes_spanned(const Tensor& t) {
  return at::detail::computeStorageNbytes(t.sizes(), t.strides(), t.itemsize(), t.storage_offset());
}

inline Tensor laid_out_as(const Tensor& t, Storage storage, DispatchKey key) {
  auto twin = at::detail::make_tensor<TensorImpl>(std::move(storage), DispatchKeySet(key), t.dtype());
  twin.unsafeGetTensorImpl()->set_sizes_and_strides(t.sizes(), t.strides(), t.storage_offset());
  twin._set_conj(t.is_conj());
  twin._set_neg(t.is_neg());
  return twin;
}

// The same memory as a CPU tensor, which keeps it alive.
inline Tensor on_host(const Tensor& t) {
  if (!t.is_cuda()) return t;
  const Storage& storage = t.storage();
  TORCH_CHECK(
      !t.numel() || bytes_spanned(t) <= storage.nbytes(),
      "CUDA error: an illegal memory access was encountered: the tensor's storage has been freed");
  auto release = [](void* kept) { delete static_cast<Storage*>(kept); };
  DataPtr memory(const_cast<void*>(storage.data()), new Storage(storage), release, kCPU);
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
  return unwritten(at::detail::empty_strided_generic(
      sizes, strides, &device_memory, keys, c10::dtype_or_default(dtype)));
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

inline Tensor& copy(Tensor& to, const Tensor& from, bool /*non_blocking*/) {
  on_host(to).copy_(on_host(from));
  return to;
}

// A CPU kernel's result on the current device. It keeps its memory if nothing else can see that.
inline Tensor from_host(const Tensor& host) {
  auto& storage = *host.storage().unsafeGetStorageImpl();
  if (host.storage().use_count() == 1 && storage.data_ptr().get_context() == storage.data()) {
    size_t bytes = storage.nbytes();
    DataPtr memory = on_device(storage.set_data_ptr({nullptr, kCPU}), bytes);
    Storage moved(Storage::use_byte_size_t(), bytes, std::move(memory), &device_memory, true);
    return laid_out_as(host, std::move(moved), DispatchKey::CUDA);
  }
  Tensor t = emulated::empty(host.sizes(), host.scalar_type(), {}, {}, {}, {});
  return copy(t, host, false);
}

}  // namespace emulated
