// The handle of a collective, which waits and keeps tensors alive as ProcessGroupNCCL's does.
#pragma once
#include <torch/csrc/distributed/c10d/Work.hpp>

#include "runtime.h"

namespace emulated {

class Work : public c10d::Work {
  const Stream stream;
  const Clock ended;
  const std::vector<int64_t> own_tasks;
  const bool blocks_host;
  const std::vector<Tensor> outputs;
  std::vector<Tensor> kept;
  c10::intrusive_ptr<c10::ivalue::Future> future;
  Questions questions;

 public:
  // For what has just been given to `stream`. It keeps the `kept` tensors until it is waited for.
  Work(
      Stream stream, std::vector<int64_t> own_tasks, TensorList outputs, TensorList kept,
      bool blocks_host)
      : stream(stream),
        ended(is_watched() ? outstanding(stream) : Clock()),
        own_tasks(std::move(own_tasks)),
        blocks_host(blocks_host),
        outputs(outputs.vec()),
        kept(kept.vec()) {
    // A future with devices makes whoever uses it wait for the stream that it was completed on.
    c10::StreamGuard there(stream);
    future = c10::make_intrusive<c10::ivalue::Future>(
        ListType::ofTensors(), std::vector{stream.device()});
    future->markCompleted(this->outputs);
  }

  // If nobody waits, torch's watchdog keeps the tensors until the collective has ended.
  ~Work() override {
    for (const Tensor& t : kept) protect(t.storage().data(), stream, &History::held_for);
  }

  void synchronize() override {
    stream_waits(current_stream(stream.device_index()), ended);
    kept.clear();
  }

  bool wait(std::chrono::milliseconds timeout) override {
    synchronize();
    if (blocks_host || timeout != kNoTimeout) host_waits(ended, timeout.count() / 1000.0);
    wait_for(own_tasks, Patience::OF_A_CALL);  // so that an error shows here, if it can
    return true;
  }

  void blockCurrentStream() { synchronize(); }
  bool isCompleted() override { return has_finished(ended, questions); }
  std::vector<Tensor> result() override { return outputs; }
  c10::intrusive_ptr<c10::ivalue::Future> getFuture() override { return future; }
};

inline c10::intrusive_ptr<c10d::Work> new_work(
    Stream stream, std::vector<int64_t> own_tasks, TensorList outputs, TensorList kept,
    bool blocks_host) {
  return c10::make_intrusive<Work>(stream, std::move(own_tasks), outputs, kept, blocks_host);
}

}  // namespace emulated
