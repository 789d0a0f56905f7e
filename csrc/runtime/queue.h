// The tape being recorded, the flushed ones that wait, and the worker that runs them in order.
// See Note [Locks and the GIL].
#pragma once

#include <chrono>
#include <condition_variable>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>

#include "record/tape.h"
#include "runtime/plan_cache.h"
#include "runtime/process.h"
#include "runtime/replay.h"

namespace lazy_tvm {

class Queue {
 public:
  // Returns null to have the tape replayed through ATen. Called with no lock held.
  using Compiler = std::function<std::shared_ptr<const Plan>(const Tape&)>;
  using Time = std::chrono::steady_clock::time_point;

  void set_compiler(Compiler compiler) { compiler_ = std::move(compiler); }

  void append(const Operator& op, c10::ArrayRef<c10::IValue> arguments,
              c10::ArrayRef<at::Tensor> created, c10::ArrayRef<Place> places);

  // Hands the tape to the worker. Waits only for a compile, or for room in the queue.
  // This and every wait raise the failure of an earlier step, once.
  void flush(std::string_view reason);
  void synchronize(std::string_view reason);

  // A point in the program: everything recorded so far.
  int64_t position();
  // Both flush if the point is still on the tape.
  bool has_passed(int64_t position);
  void wait_for(int64_t position, std::string_view reason);
  // Flushes, and has the worker note when it gets here. Returns the position to wait for.
  int64_t stamp(std::shared_ptr<Time> time);

  // At exit: waits for the running step, and runs no more. Returns a failure never raised.
  std::optional<std::string> shut_down();
  // Keeps the worker from starting a step, so that tests can see what is asynchronous.
  void hold(bool held);
  void clear_plans();
  void release_workspace();

 private:
  struct Job {
    std::unique_ptr<Tape> tape;
    int threads = 1;
    bool ready = false;  // false while it is being compiled
    std::shared_ptr<const Plan> plan;
    std::vector<std::shared_ptr<Time>> times;
  };
  using Lock = std::unique_lock<std::mutex>;

  std::shared_ptr<Job> cut();
  void compile(Job& job, Lock& lock);
  void wait_until(Lock& lock, c10::function_ref<bool()> done);
  void raise_failure();
  void work();
  std::optional<Failure> run(const Job& job);

  std::mutex mutex_;
  std::condition_variable work_ready_, progress_;
  Compiler compiler_;
  PlanCache plans_;
  std::unique_ptr<Tape> tape_ = std::make_unique<Tape>(1);
  size_t held_bytes_checked_ = 0;
  std::deque<std::shared_ptr<Job>> jobs_;  // the front one may be running
  int64_t finished_ = 0;                   // the last tape that has run or been dropped
  std::optional<Failure> failure_;         // while there is one, `jobs_` is empty
  Block workspace_;
  bool started_ = false, running_ = false, held_ = false, stopped_ = false;
};

Queue& queue();

void check_not_lost(const Slot& slot);

}  // namespace lazy_tvm
