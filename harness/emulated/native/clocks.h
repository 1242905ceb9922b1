// Which work is certain to have ended before other work begins, by vector clocks.
//
// Each piece of work gets a stamp: its stream, and the next number of one counter. A clock holds,
// for each stream, the latest of its stamps that has been waited for. Every stream and every event
// has a clock, and all threads of the host share one. What the host has waited for lies before all
// that it issues later, so the other clocks leave that out.
#pragma once
#include <c10/core/Stream.h>

#include <array>
#include <atomic>
#include <map>
#include <mutex>
#include <optional>

namespace emulated {
using c10::DeviceIndex, c10::StreamId;

constexpr int MOST_DEVICES = 127;  // all that a DeviceIndex can name
inline thread_local DeviceIndex current_device = 0;
inline thread_local std::array<StreamId, MOST_DEVICES> current_streams{};

// Guards the clocks, the blocks of memory and the tasks. Whoever holds it must not call Python.
// Never destroyed, here and elsewhere: tensors are still freed while the process exits.
inline auto& state_lock = *new std::mutex;

// Unwatched work, which is shardcheck's own, leaves no trace in any clock.
inline std::atomic<bool> process_is_watched{true};
inline thread_local bool thread_is_watched = true;
inline bool is_watched() { return thread_is_watched && process_is_watched; }

struct StreamKey {
  int32_t device, id;

  StreamKey(int64_t device = -1, int64_t id = 0) : device(device), id(id) {}
  StreamKey(c10::Stream stream) : StreamKey(stream.device_index(), stream.id()) {}
  auto operator<=>(const StreamKey&) const = default;
};
inline const StreamKey HOST;

inline StreamKey current_stream(DeviceIndex device) { return {device, current_streams[device]}; }

struct Stamp {
  StreamKey stream;
  int64_t time = 0;
};

struct Clock {
  std::map<StreamKey, int64_t> times;

  bool covers(Stamp stamp) const {
    auto found = times.find(stamp.stream);
    return stamp.time <= (found == times.end() ? 0 : found->second);
  }
};

inline auto& host_clock = *new Clock;
inline auto& stream_clocks = *new std::map<StreamKey, Clock>;

inline Clock& clock_of(StreamKey stream) {
  return stream == HOST ? host_clock : stream_clocks[stream];
}

// Whether that work ends before the work that is now given to `stream` begins.
inline bool is_before(Stamp stamp, StreamKey stream) {
  return host_clock.covers(stamp) || clock_of(stream).covers(stamp);
}

// A CUDA graph's capture begins with this stamp. A stream joins it by waiting for work after that.
inline std::optional<Stamp> capture_start;

inline bool is_capturing(StreamKey stream) {
  std::lock_guard held(state_lock);
  return capture_start && clock_of(stream).covers(*capture_start);
}

inline int64_t launches = 0;
inline Stamp next_stamp(StreamKey stream) {
  return {stream, clock_of(stream).times[stream] = ++launches};
}

inline void join(Clock& clock, const Clock& awaited) {
  for (auto [stream, time] : awaited.times)
    if (!host_clock.covers({stream, time}) && !clock.covers({stream, time}))
      clock.times[stream] = time;
}

// The work that an event waits for, if it is recorded on `stream` now.
inline Clock outstanding(StreamKey stream) {
  std::lock_guard held(state_lock);
  Clock& clock = clock_of(stream);
  std::erase_if(
      clock.times, [](auto entry) { return host_clock.covers({entry.first, entry.second}); });
  return clock;
}

inline Clock outstanding_on_device(DeviceIndex device) {
  std::lock_guard held(state_lock);
  Clock all;
  for (const auto& [stream, clock] : stream_clocks)
    if (stream.device == device) join(all, clock);
  return all;
}

inline void stream_waits(StreamKey stream, const Clock& awaited) {
  std::lock_guard held(state_lock);
  join(clock_of(stream), awaited);
}

}  // namespace emulated
