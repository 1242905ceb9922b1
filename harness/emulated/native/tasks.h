// Work on a stream: what it touches, and whether it can run yet.
//
// A kernel runs as it is called. A collective cannot, as it needs its peers, so it becomes a task
// that tasks.py runs in the background. A kernel that needs a task's memory waits for it. If that
// wait would never end because this host has more to issue first, the kernel becomes a task too,
// and the host runs ahead as it does on a GPU. None of these waits counts as ordering.
#pragma once
#include "pinned.h"

namespace emulated {

// How long the host waits for tasks. tasks.py has the same list, and says what each means.
enum class Patience { TO_THE_END, OF_A_CALL, OF_A_KERNEL, NONE };

struct Use {
  Footprint bytes;
  bool writes;
  c10::StorageImpl* storage;  // only until the use has been noted
};
using Uses = c10::SmallVector<Use, 4>;

struct Task {
  Stamp stamp;
  Uses uses;
  std::function<void()> kernel;  // a collective has none
};
inline auto& tasks = *new std::map<int64_t, Task>;  // the unfinished ones

inline Stack call_python(const char* name, Stack stack) {
  auto op = c10::Dispatcher::singleton().findSchemaOrThrow(name, "");
  op.redispatchBoxed(DispatchKeySet(DispatchKey::CPU), &stack);
  return stack;
}

// Whether they have ended. It throws if one has failed, or can never end.
inline bool wait_for(const std::vector<int64_t>& awaited, Patience patience, double seconds = 0) {
  if (awaited.empty()) return true;
  if (!is_watched() && patience != Patience::NONE) patience = Patience::TO_THE_END;
  return call_python("emulated::wait_for", {awaited, int64_t(patience), seconds})[0].toBool();
}

inline std::vector<int64_t> tasks_within(const Clock& clock) {
  std::lock_guard held(state_lock);
  std::vector<int64_t> found;
  for (const auto& [id, task] : tasks)
    if (clock.covers(task.stamp)) found.push_back(id);
  return found;
}

inline void require_not_captured(const Clock& awaited) {
  std::lock_guard held(state_lock);
  TORCH_CHECK(
      !capture_start || !awaited.covers(*capture_start),
      "CUDA error: operation not permitted when stream is capturing");
}

inline void host_waits(Clock awaited, double seconds = 0) {
  require_not_captured(awaited);
  wait_for(tasks_within(awaited), Patience::TO_THE_END, seconds);
  if (is_watched()) note_host_wait(awaited);
}

// How often an event, a stream or a handle has been asked whether it has finished.
struct Questions {
  int count = 0;
  int64_t launches_at_last = -1;

  // Only a yes ends a loop that polls. One that launches work in between gets it later.
  bool ask_again() {
    const bool only_polls = std::exchange(launches_at_last, launches) == launches;
    return ++count >= 16 || only_polls;
  }
};

// A slow GPU says no, and code must be right then too. So work that nobody has waited for is
// unfinished for as long as the program can go on with that answer.
inline bool has_finished(Clock awaited, Questions& questions) {
  require_not_captured(awaited);
  if (!wait_for(tasks_within(awaited), Patience::NONE)) return false;
  if (notes_accesses()) {
    std::lock_guard held(state_lock);
    auto is_known = [](auto entry) { return host_clock.covers({entry.first, entry.second}); };
    if (!std::ranges::all_of(awaited.times, is_known) && !questions.ask_again()) return false;
  }
  questions = {};
  host_waits(awaited);
  return true;
}

inline void run_kernel(int64_t id) {
  std::function<void()> kernel;
  if (std::lock_guard held(state_lock); tasks.contains(id)) kernel = std::move(tasks[id].kernel);
  if (kernel) kernel();
}

inline void forget_task(int64_t id) {
  std::unique_lock held(state_lock);
  auto ended = tasks.extract(id);
  held.unlock();  // its kernel may hold tensors, and freeing one takes the lock
}

// One kernel, copy or collective, as it is given to a stream.
class Launch {
  const std::string op;
  const StreamKey on;
  Uses uses;
  Access access;

  bool conflicts_with(const Task& task) const {
    for (const Use& ours : uses)
      for (const Use& theirs : task.uses)
        if ((ours.writes || theirs.writes) && overlap(ours.bytes, theirs.bytes)) return true;
    return false;
  }

 public:
  Launch(std::string op, StreamKey stream) : op(std::move(op)), on(stream) {}
  Launch(std::string op, DeviceIndex device) : Launch(std::move(op), current_stream(device)) {}

  StreamKey stream() const { return on; }
  const Access& noted() const { return access; }

  Launch on_stream(StreamKey stream) const {
    Launch same(op, stream);
    same.uses = uses;
    return same;
  }

  void add(Footprint bytes, bool writes, c10::StorageImpl* storage) {
    uses.push_back({std::move(bytes), writes, storage});
  }
  void add(const Tensor& t, bool writes) {
    if (t.numel() && t.has_storage())
      add(footprint_of(t), writes, t.storage().unsafeGetStorageImpl());
  }

  // Whether it can run now.
  bool wait_for_memory(Patience patience) const {
    std::vector<int64_t> awaited;
    {
      std::lock_guard held(state_lock);
      for (const auto& [id, task] : tasks)
        if (conflicts_with(task)) awaited.push_back(id);
    }
    return wait_for(awaited, patience);
  }

  // Gives it its stamp, and looks for races with what came before.
  void note() {
    const bool notes = notes_accesses();
    if (notes) access.call = Call::here(op);
    Races races;
    {
      std::lock_guard held(state_lock);
      if (is_watched()) access.stamp = next_stamp(on);
      if (!detects_races) return;
      for (const Use& use : uses) {
        Block* block = block_at(reinterpret_cast<void*>(use.bytes.begin));
        if (block && use.writes) forget_uploads(*block, use.bytes);
        if (!block || !notes) continue;
        History& history = block->history;
        if (!history.storage)
          history.storage.emplace(c10::intrusive_ptr<c10::StorageImpl>::reclaim_copy(use.storage));
        if (!*history.allocation.call.op) history.allocation.call = access.call;  // its result
        const bool is_whole = use.bytes.dims.empty() && use.bytes.run == block->bytes;
        note_access(history, use.bytes, is_whole, {access.stamp, access.call, use.writes}, races);
        if (block->device.is_cpu()) pinned_in_use.insert(block), watch_the_cpu_if_needed();
      }
    }
    report(races);
  }

  // After `note`. Returns the new task, and then the unfinished ones that it must wait for.
  std::vector<int64_t> as_task(std::function<void()> kernel = {}) {
    static int64_t newest = 0;
    std::lock_guard held(state_lock);
    std::vector<int64_t> ids{++newest};
    for (const auto& [id, task] : tasks)
      if (clock_of(on).covers(task.stamp) || conflicts_with(task)) ids.push_back(id);
    // No clock covers an unwatched task, so only its handle and its memory are waited for.
    tasks[ids[0]] = {is_watched() ? access.stamp : Stamp{on, INT64_MAX}, uses, std::move(kernel)};
    return ids;
  }

  void run_later(std::function<void()> kernel) {
    call_python("emulated::run_later", {op, as_task(std::move(kernel))});
  }
};

}  // namespace emulated
