// Copies between the host and the devices, with CUDA's rules on who waits for whom.
#pragma once
#include "graphs.h"

namespace emulated {

// Otherwise torch copies through a temporary in pageable memory, which the CPU fills or empties.
// Only a `non_blocking` copy converts the dtype on the device.
inline bool is_used_directly(const Tensor& host, const Tensor& gpu, bool non_blocking) {
  const bool same_dtype = host.dtype() == gpu.dtype();
  if (!is_pinned(host) || host.numel() != gpu.numel()) return false;
  if (host.is_contiguous()) return same_dtype || non_blocking;
  return same_dtype && host.is_non_overlapping_and_dense() && host.strides() == gpu.strides();
}

inline void make_wait(StreamKey waiting, StreamKey awaited) {
  if (waiting != awaited && is_watched()) stream_waits(waiting, outstanding(awaited));
}

// Returns whether it has run already.
inline bool launch_copy(Launch& launch, const Tensor& to, const Tensor& from, bool host_needs_it) {
  const Tensor target = on_host(to), source = on_host(from);
  if (is_capturing(launch.stream())) {
    if (host_needs_it) require_not_captured(outstanding(launch.stream()));
    TORCH_CHECK(
        from.is_cuda() || is_pinned(from),
        "Cannot copy from the CPU during CUDA graph capture unless the tensor is pinned.");
    capture(launch, [target, source] { target.copy_(source); });
    return false;
  }
  const bool can_run =
      launch.wait_for_memory(host_needs_it ? Patience::TO_THE_END : Patience::OF_A_KERNEL);
  if (can_run) target.copy_(source);
  launch.note();
  const bool may_change = from.is_cpu() && !is_pinned(from);
  if (!can_run)
    launch.run_later(
        [target, source = may_change ? source.clone() : source] { target.copy_(source); });
  return can_run;
}

// Between two devices it runs on the source's stream, and the two current streams wait for each
// other.
inline void copy_on_devices(const Tensor& to, const Tensor& from) {
  Launch launch("copy_", from.device().index());
  const StreamKey other = current_stream(to.device().index());
  launch.add(from, false), launch.add(to, true);
  make_wait(launch.stream(), other);
  launch_copy(launch, to, from, false);
  make_wait(other, launch.stream());
}

// From pageable memory, a `non_blocking` copy has read its source when it returns, but may not
// have reached the device.
inline void copy_to_device(const Tensor& to, const Tensor& from, bool non_blocking) {
  Launch launch("copy_", to.device().index());
  const bool is_direct = is_used_directly(from, to, non_blocking);
  is_direct ? launch.add(from, false) : host_uses(from, "copy_", false);
  launch.add(to, true);
  const bool has_run = launch_copy(launch, to, from, !non_blocking);
  if (!non_blocking)
    host_waits(outstanding(launch.stream()));
  else if (is_direct && has_run && notes_accesses())
    note_upload(from, launch.noted());
}

// To pageable memory it always blocks.
inline void copy_to_host(const Tensor& to, const Tensor& from, bool non_blocking) {
  Launch launch("copy_", from.device().index());
  const bool is_direct = is_used_directly(to, from, non_blocking),
             blocks = !is_direct || !non_blocking;
  launch.add(from, false);
  if (is_direct) launch.add(to, true);
  launch_copy(launch, to, from, blocks);
  if (blocks) host_waits(outstanding(launch.stream()));
  if (!is_direct) host_uses(to, "copy_", true);
}

// `is_set_to` would first resolve a conjugate view, by a copy.
inline bool is_same_view(const Tensor& a, const Tensor& b) {
  return a.is_alias_of(b) && a.storage_offset() == b.storage_offset() && a.sizes() == b.sizes() &&
         a.strides() == b.strides() && a.dtype() == b.dtype() && a.is_conj() == b.is_conj() &&
         a.is_neg() == b.is_neg();
}

inline Tensor& copy(Tensor& to, const Tensor& from, bool non_blocking) {
  // CUDA does nothing then, and does not wait either.
  if (!to.numel() || is_same_view(to, from))
    on_host(to).copy_(on_host(from));
  else if (to.is_cuda() && from.is_cuda())
    copy_on_devices(to, from);
  else if (to.is_cuda())
    copy_to_device(to, from, non_blocking);
  else
    copy_to_host(to, from, non_blocking);
  return to;
}

}  // namespace emulated
