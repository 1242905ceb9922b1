// Finds two accesses to the same bytes, one of them a write, that nothing orders.
//
// Each block of memory has a history: for every stream, the latest read and write of each view.
// A new access is held against those of the streams that it has not waited for.
//
// CUDA's caching allocator gives a freed block, at once, to the next tensor that is made on the
// stream that the block was made on. Which block a tensor gets depends on sizes, which differ
// between a test and a real model. So every new block inherits the unfinished uses of all blocks
// that were freed to its stream's pool, and a write to it is held against those too.
//
// Its functions are called under `state_lock`, unless they say otherwise.
#pragma once
#include <set>

#include "clocks.h"
#include "footprint.h"
#include "places.h"

namespace emulated {

inline bool detects_races = true;
inline bool notes_accesses() { return detects_races && is_watched(); }

// races.py reads this struct.
struct Access {
  Stamp stamp;
  Call call;
  bool writes = false;
};

// It keeps the storage's address from being used again, and Python finds a tensor's name by that.
using WeakStorage = std::optional<c10::weak_intrusive_ptr<c10::StorageImpl>>;

struct Race {
  enum Kind { UNORDERED, FREED_IN_USE, WRITTEN_TOO_EARLY } kind;
  // FREED_IN_USE has a use, the free, a write to the memory's next tensor, and the allocation.
  // WRITTEN_TOO_EARLY has an allocation, a write, and a use of the memory's last tensor.
  std::array<Access, 4> accesses;
  WeakStorage storage;
  int64_t begin = 0, end = INT64_MAX;  // the addresses that both accesses span
};
using Races = std::vector<Race>;

// A use of a freed block that may still be under way.
struct Leftover {
  Access use;
  std::optional<Access> free;  // only if the block's own stream had not waited for the use
  WeakStorage storage;
  Access allocation;
};

struct History {
  struct Trail {
    Access latest;
    std::map<std::pair<Footprint, bool>, Access> by_view;  // and by whether it wrote
  };
  Access allocation;  // on the stream whose pool the block returns to
  std::vector<Leftover> inherited;
  std::map<StreamKey, Trail> trails;
  std::set<StreamKey> recorded;  // by record_stream: reuse waits for these
  std::set<StreamKey> held_for;  // NCCL's streams, for which torch keeps a tensor, but not its size
  WeakStorage storage;
};

inline auto& pools = *new std::map<StreamKey, std::vector<Leftover>>;
inline auto& reported = *new std::set<std::tuple<const char*, int, const char*, int>>;

// A freed tensor races with every new one until the host waits, so it is reported once. Any other
// race goes to Python each time, since other callers may lie behind the same two lines.
inline void add_race(Races& races, Race race) {
  const Place &first = race.accesses[0].call.place, &second = race.accesses[1].call.place;
  if (race.kind != Race::FREED_IN_USE ||
      reported.emplace(first.file, first.line, second.file, second.line).second)
    races.push_back(std::move(race));
}

inline void (*tell_python)(int kind, const Access* accesses, const void* storage, int64_t, int64_t);

// It must not be called under `state_lock`.
inline void report(const Races& races) {
  for (const Race& race : races) {
    const void* storage = race.storage ? race.storage->_unsafe_get_target() : nullptr;
    tell_python(race.kind, race.accesses.data(), storage, race.begin, race.end);
  }
}

inline void drop_finished(History& history) {
  std::erase_if(
      history.trails, [](auto& entry) { return host_clock.covers(entry.second.latest.stamp); });
}

// Of each stream it takes the latest conflict only: to wait for that is to wait for them all.
inline bool find_unordered(
    History& history, const Footprint& bytes, const Access& now, Races& races) {
  bool found = false;
  for (const auto& [stream, trail] : history.trails) {
    if (is_before(trail.latest.stamp, now.stamp.stream)) continue;
    const Access* earlier = nullptr;
    const Footprint* earlier_bytes = nullptr;
    for (const auto& [view, access] : trail.by_view) {
      bool matters = (access.writes || now.writes) && !is_before(access.stamp, now.stamp.stream);
      bool is_later = !earlier || std::pair(access.stamp.time, access.writes) >
                                      std::pair(earlier->stamp.time, earlier->writes);
      if (matters && is_later && overlap(view.first, bytes))
        earlier = &access, earlier_bytes = &view.first;
    }
    if (!earlier) continue;
    found = true;
    int64_t begin = std::max(bytes.begin, earlier_bytes->begin);
    int64_t end = std::min(bytes.end(), earlier_bytes->end());
    add_race(races, {Race::UNORDERED, {*earlier, now}, history.storage, begin, end});
  }
  return found;
}

inline void find_reuse(const History& history, const Access& write, Races& races) {
  for (const auto& [use, free, storage, allocation] : history.inherited) {
    if (is_before(use.stamp, write.stamp.stream)) continue;
    if (free && !is_before(use.stamp, history.allocation.stamp.stream))
      add_race(races, {Race::FREED_IN_USE, {use, *free, write, allocation}, storage});
    else
      add_race(races, {Race::WRITTEN_TOO_EARLY, {history.allocation, write, use}, history.storage});
  }
}

inline void note_access(
    History& history, const Footprint& bytes, bool is_whole, const Access& now, Races& races) {
  drop_finished(history);
  if (!find_unordered(history, bytes, now, races) && now.writes) find_reuse(history, now, races);
  if (now.stamp.stream == HOST) return;  // which has finished before it issues anything else
  History::Trail& trail = history.trails[now.stamp.stream];
  if (now.writes && is_whole) trail.by_view.clear(), history.inherited.clear();
  trail.by_view[{bytes, now.writes}] = trail.latest = now;
}

// Keeps the pool small: a stream's later use stands for its earlier ones of the same kind.
inline void add_to_pool(std::vector<Leftover>& pool, Leftover left) {
  auto kind = [](const Leftover& each) {
    Place use = each.free ? each.use.call.place : Place(),
          free = each.free ? each.free->call.place : Place();
    return std::tuple(each.use.stamp.stream, use.file, use.line, free.file, free.line);
  };
  auto known = std::ranges::find(pool, kind(left), kind);
  if (known == pool.end())
    pool.push_back(std::move(left));
  else if (known->use.stamp.time < left.use.stamp.time)
    *known = std::move(left);
}

inline void note_allocation(History& history) {
  auto& pool = pools[history.allocation.stamp.stream];
  std::erase_if(pool, [](const Leftover& left) { return host_clock.covers(left.use.stamp); });
  history.inherited = pool;
}

// The uses that the allocator does not wait for before it gives the block away.
inline std::vector<Access> unprotected_uses(History& history) {
  drop_finished(history);
  history.recorded.merge(history.held_for);
  history.recorded.erase(history.allocation.stamp.stream);
  std::vector<Access> uses;
  for (const auto& [stream, trail] : history.trails) {
    auto protects = [&](StreamKey recorded) { return is_before(trail.latest.stamp, recorded); };
    if (std::ranges::none_of(history.recorded, protects)) uses.push_back(trail.latest);
  }
  return uses;
}

// It takes `state_lock` itself, as it must ask Python for the place in between.
inline void note_free(History& history) {
  const StreamKey home = history.allocation.stamp.stream;
  std::unique_lock held(state_lock);
  for (const Access& use : unprotected_uses(history)) {
    Leftover left{use};
    if (!is_before(use.stamp, home)) {
      held.unlock();
      left = {use, Access{{home}, Call::here("free")}, history.storage, history.allocation};
      held.lock();
    }
    add_to_pool(pools[home], std::move(left));
  }
}

}  // namespace emulated
