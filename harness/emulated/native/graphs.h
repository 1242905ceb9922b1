// CUDA graphs: a capture keeps each kernel instead of running it, and a replay runs them.
//
// A kept kernel holds the addresses of its tensors, and their memory. While it is captured it is
// noted on its stream as any other, which finds the races between a graph's own branches. In a
// replay all are noted on the current stream, which finds those with the work around the graph.
#pragma once
#include "tensors.h"

namespace emulated {

struct Graph {
  // Each replay goes on from where the generator is then, and draws as many numbers.
  struct Draws {
    Generator generator;
    uint64_t first_offset, count = 0;
  };
  struct Node {
    Maybe<Launch> launch;  // none if graphs.py runs it
    std::function<void()> kernel;
    Draws* draws = nullptr;
    uint64_t offset = 0;  // from the replay's first
  };
  std::vector<Node> nodes;
  std::map<const void*, Draws> draws;  // by the generator's state
};

// Only graphs.py and the threads that work for it use these, one at a time.
inline auto& graphs = *new std::map<int64_t, std::shared_ptr<Graph>>;
inline std::shared_ptr<Graph> graph_in_capture;

inline void begin_capture(int64_t id) {
  const StreamKey origin = current_stream(current_device);
  TORCH_CHECK(origin.id != 0, "CUDA graphs must be captured on a non-default stream.");
  TORCH_CHECK(!graph_in_capture, "CUDA error: operation not permitted when stream is capturing");
  // What is noted in the capture does not really run, and must race with nothing outside it.
  host_waits(outstanding_on_device(current_device));
  graph_in_capture = graphs[id] = std::make_shared<Graph>();
  std::lock_guard held(state_lock);
  capture_start = next_stamp(origin);
}

inline void end_capture() {
  Stamp start;
  bool is_joined = true;
  {
    std::lock_guard held(state_lock);
    start = *std::exchange(capture_start, {});
    for (auto& [stream, clock] : stream_clocks)
      if (auto last = clock.times.find(stream); last != clock.times.end() && clock.covers(start))
        is_joined &= is_before({stream, last->second}, start.stream);
  }
  for (auto& [state, draws] : graph_in_capture->draws) {
    draws.count = draws.generator.get_offset() - draws.first_offset;
    draws.generator.set_offset(draws.first_offset);
  }
  graph_in_capture.reset();
  host_waits(outstanding_on_device(start.stream.device));
  TORCH_CHECK(is_joined, "CUDA error: capturing stream has unjoined work");
  TORCH_CHECK(
      current_stream(start.stream.device) == start.stream,
      "Capture must end on the same stream it began on.");
}

// The node of a kernel that is about to draw from this generator.
inline Graph::Node node_that_draws(Generator generator) {
  const void* state = generator.get<SeedAndOffset>()->state.get();
  const Graph::Draws first{generator.graphsafe_get_state(), generator.get_offset()};
  Graph::Draws& draws = graph_in_capture->draws.try_emplace(state, first).first->second;
  return {.draws = &draws, .offset = generator.get_offset() - draws.first_offset};
}

inline void capture(Launch& launch, std::function<void()> kernel, Graph::Node node = {}) {
  TORCH_CHECK(
      launch.stream().id != 0,
      "CUDA error: operation would make the legacy stream depend on a capturing stream");
  launch.note();
  node.launch.emplace(launch), node.kernel = std::move(kernel);
  std::lock_guard held(state_lock);
  graph_in_capture->nodes.push_back(std::move(node));
}

inline void capture_python(int64_t graph, int64_t index) {
  auto call = [=] { call_python("emulated::replay_python", {graph, index}); };
  std::lock_guard held(state_lock);
  graph_in_capture->nodes.push_back({.kernel = call});
}

inline void replay_kernel(const Graph::Node& node) {
  Launch launch = node.launch->on_stream(current_stream(current_device));
  const bool can_run =
      launch.wait_for_memory(node.draws ? Patience::TO_THE_END : Patience::OF_A_KERNEL);
  std::function<void()> kernel = node.kernel;  // a copy, since a run uses up its arguments
  if (c10::InferenceMode as_a_task_is_run; can_run) kernel();
  launch.note();
  if (!can_run) launch.run_later(std::move(kernel));
}

inline void replay(int64_t id) {
  TORCH_CHECK(
      !is_capturing(current_stream(current_device)),
      "CUDA error: operation not permitted when stream is capturing");
  const std::shared_ptr<Graph> graph = graphs.at(id);
  for (auto& [state, draws] : graph->draws) draws.first_offset = draws.generator.get_offset();
  for (const Graph::Node& node : graph->nodes) {
    if (node.draws) node.draws->generator.set_offset(node.draws->first_offset + node.offset);
    node.launch ? replay_kernel(node) : node.kernel();
  }
  for (auto& [state, draws] : graph->draws)
    draws.generator.set_offset(draws.first_offset + draws.count);
}

}  // namespace emulated
