// The tape being recorded, the flushed ones that wait, and the worker that runs them in order.
// See Note [Locks and the GIL].
#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <thread>

#include "record/tape.h"
#include "runtime/plan_cache.h"
#include "runtime/process.h"
#include "runtime/replay.h"

namespace lazy_tvm {

class Queue {
 public:
  // A tape that has no plan. It may be run meanwhile, which empties its slots.
  struct Miss {
    const Tape& tape;
    size_t slots;
    int64_t unused_like_it, unused_in_a_row;  // see PlanCache
  };
  // Returns null to have the tape replayed through ATen. Called with no lock held.
  using Compiler = std::function<std::shared_ptr<const Plan>(const Miss&)>;
  using Time = std::chrono::steady_clock::time_point;

  void set_compiler(Compiler compiler) { compiler_ = std::move(compiler); }
  // Called just before a failure is raised, with no lock held.
  void on_failure(std::function<void()> handler) { on_failure_ = std::move(handler); }

  void append(const Operator& op, c10::ArrayRef<c10::IValue> arguments,
              c10::ArrayRef<at::Tensor> created, c10::ArrayRef<Place> places);

  // Hands the tape to the worker. Waits only for a compile, or for room in the queue.
  // This and every wait raise the failure of an earlier step, once.
  void flush(std::string_view reason);
  void synchronize(std::string_view reason);
  // For a thread that is not the program's: raises nothing, and waits only for a compile.
  void flush_for_peers(std::string_view reason);
  // How many ops the tape at this position has, or 0 once it has been flushed.
  size_t unflushed_ops(int64_t position);

  // A point in the program: everything recorded so far.
  int64_t position();
  // Both flush if the point is still on the tape.
  bool has_passed(int64_t position);
  void wait_for(int64_t position, std::string_view reason);
  // Flushes, and has the worker note when it gets here. Returns the position to wait for.
  int64_t stamp(std::shared_ptr<Time> time);

  // Returns a failure that was never raised. From here on the worker runs only while this thread
  // waits for it, so that later exit handlers can read tensors but no kernel outlives Python.
  std::optional<std::string> shut_down();
  // Stops the worker before its next kernel, so that tests can see what is asynchronous.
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

  const char* reason_to_cut();
  std::shared_ptr<Job> cut();
  std::shared_ptr<Job> submit(std::string_view reason, Lock& lock);
  void compile(Job& job, Lock& lock);
  void wait_until(Lock& lock, c10::function_ref<bool()> done);
  void raise_failure(Lock& lock);
  void stop_worker(Lock& lock);
  void work();
  std::optional<Failure> run(const Job& job);

  std::mutex mutex_;
  std::condition_variable work_ready_, progress_;
  Compiler compiler_;
  std::function<void()> on_failure_;
  PlanCache plans_;
  std::unique_ptr<Tape> tape_ = std::make_unique<Tape>(1);
  size_t held_bytes_checked_ = 0;
  std::vector<const Operator*> seam_;  // the last ops of the tape before this one, if it was full
  std::deque<std::shared_ptr<Job>> jobs_;  // the front one may be running
  int64_t finished_ = 0;                   // the last tape that has run or been dropped
  std::optional<Failure> failure_;         // while there is one, `jobs_` is empty
  Block workspace_;
  bool started_ = false, running_ = false;
  std::atomic<bool> held_{false};
  int compiles_under_way_ = 0;
  std::optional<std::thread::id> exiting_thread_;
};

Queue& queue();

}  // namespace lazy_tvm
