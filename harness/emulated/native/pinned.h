// What the CPU does to pinned memory while a `non_blocking` copy may still be using it.
//
// torch's ops on the CPU are seen through its profiler's hook, which is on only during such a
// copy. A write that goes past torch, as from NumPy or a compiled optimizer, shows in a hash.
#pragma once
#include <ATen/record_function.h>

#include "arguments.h"
#include "memory.h"

namespace emulated {

// The hash covers the gaps of a view too, but only a view without gaps is copied in the background.
inline size_t hash_of(const Footprint& bytes) {
  return std::hash<std::string_view>()(
      {reinterpret_cast<const char*>(bytes.begin), size_t(bytes.run)});
}

// Called under `state_lock`.
inline void forget_uploads(Block& block, const Footprint& written) {
  std::erase_if(block.uploads, [&](auto& upload) { return overlap(upload.first, written); });
}

// Called under `state_lock`, for the uploads that `is_due` picks.
template <class Pick>
void find_changed_uploads(Block& block, const Access& write, Races& races, const Pick& is_due) {
  std::erase_if(block.uploads, [&](auto& entry) {
    const auto& [bytes, upload] = entry;
    if (!is_due(bytes, upload)) return false;
    const bool has_changed = hash_of(bytes) != upload.hash;
    if (has_changed)
      add_race(
          races,
          {Race::UNORDERED, {upload.read, write}, block.history.storage, bytes.begin, bytes.end()});
    return has_changed || host_clock.covers(upload.read.stamp);
  });
}

// It has no op, and the place at which it was noticed.
inline Access unseen_write(const Call& noticed) { return {{HOST}, {"", noticed.place}, true}; }

// With `may_have_written`, it was code outside torch, and the hashes tell whether it wrote.
inline void host_uses(
    const Tensor& t, const std::string& op, bool writes, bool may_have_written = false) {
  if (!is_pinned(t) || !t.numel()) return;
  const Footprint bytes = footprint_of(t);
  const Call call = notes_accesses() ? Call::here(op) : Call();
  Races races;
  {
    std::lock_guard held(state_lock);
    Block* block = block_at(t.storage().data());
    if (!block) return;
    if (notes_accesses()) note_access(block->history, bytes, false, {{HOST}, call, writes}, races);
    if (notes_accesses() && may_have_written)
      find_changed_uploads(*block, {{HOST}, call, true}, races, [&](auto& read, auto&) {
        return overlap(read, bytes);
      });
    if (writes) forget_uploads(*block, bytes);
  }
  report(races);
}

inline bool only_lays_out(const c10::FunctionSchema& schema) {
  const auto* alias = schema.returns().empty() ? nullptr : schema.returns()[0].alias_info();
  const std::string& name = schema.name();
  return (alias && !alias->isWrite()) || name == "aten::set_" || name == "aten::is_set_to";
}

inline std::unique_ptr<ObserverContext> before_any_op(const RecordFunction& call) {
  const auto values = call.inputs();
  bool has_pinned = false, has_gpu = false;
  for (const IValue& value : values)
    for_tensors(
        value, [&](const Tensor& t) { has_pinned |= is_pinned(t), has_gpu |= t.is_cuda(); });
  if (!has_pinned || !call.operator_name()) return nullptr;
  const auto op = c10::Dispatcher::singleton().findOp(*call.operator_name());
  const auto& schema = op->schema();
  const std::string& name = schema.name();
  if (name == "aten::resolve_neg") {  // the last op that `tolist()` calls
    host_uses(values[0].toTensor(), "tolist", false);
    return nullptr;
  }
  // Any other op only calls ops of these kinds.
  bool has_kernel = op->hasKernelForDispatchKey(DispatchKey::CPU) && !only_lays_out(schema);
  if (name == "aten::copy_" ? has_gpu : !has_kernel || name == "aten::resize_") return nullptr;
  for (size_t position = 0; position < values.size(); ++position) {
    bool writes = is_written(schema.arguments()[position]);
    for_tensors(values[position], [&](const Tensor& t) { host_uses(t, name, writes); });
  }
  return nullptr;
}

// Called under `state_lock`.
inline void watch_the_cpu_if_needed() {
  static const CallbackHandle hook = addGlobalCallback(
      RecordFunctionCallback(before_any_op).needsInputs(true).scopes({RecordScope::FUNCTION}));
  static bool is_on = true;
  if (std::exchange(is_on, !pinned_in_use.empty()) != is_on)
    is_on ? reenableCallback(hook) : disableCallback(hook);
}

// The same bytes may be copied again before anything has waited for their last copy.
inline void note_upload(const Tensor& pinned, const Access& read) {
  const Footprint bytes = footprint_of(pinned);
  Races races;
  {
    std::lock_guard held(state_lock);
    Block& block = *block_at(pinned.storage().data());
    find_changed_uploads(block, unseen_write(read.call), races, [&](auto& earlier, auto&) {
      return earlier == bytes;
    });
    block.uploads[bytes] = {read, hash_of(bytes)};
  }
  report(races);
}

// A tensor may be freed while Python has an exception pending, so these wait for the host's next
// wait.
inline auto& found_at_a_free = *new Races;

// It is no race to free it: torch reuses pinned memory only after its copies.
inline void note_pinned_free(Block& block) {
  if (block.uploads.empty()) return;
  const Access write = unseen_write(Call::here(""));
  std::lock_guard held(state_lock);
  find_changed_uploads(block, write, found_at_a_free, [](auto&, auto&) { return true; });
}

// The host has now waited for this work.
inline void note_host_wait(const Clock& awaited) {
  bool has_pinned;
  {
    std::lock_guard held(state_lock);
    join(host_clock, awaited);
    has_pinned = !pinned_in_use.empty() || !found_at_a_free.empty();
    watch_the_cpu_if_needed();
  }
  if (!has_pinned) return;
  const Access write = unseen_write(Call::here(""));
  Races races;
  {
    std::lock_guard held(state_lock);
    races.swap(found_at_a_free);
    std::erase_if(pinned_in_use, [&](Block* block) {
      find_changed_uploads(*block, write, races, [](auto&, auto& upload) {
        return host_clock.covers(upload.read.stamp);
      });
      drop_finished(block->history);
      return block->history.trails.empty();
    });
    watch_the_cpu_if_needed();
  }
  report(races);
}

}  // namespace emulated
