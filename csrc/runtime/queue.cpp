#include "runtime/queue.h"

#include <ATen/Parallel.h>

#include <thread>

#include "record/fallback.h"
#include "runtime/metrics.h"
#include "runtime/settings.h"
#include "runtime/thread_pool.h"

namespace lazy_tvm {
namespace {

constexpr char kShutDown[] = "the \"tvm\" device has shut down, because Python is exiting";
constexpr auto kInterruptCheck = std::chrono::milliseconds(50);
// A tape is flushed once it alone keeps this much memory from being freed.
constexpr size_t kMostDeadBytes = size_t{512} << 20;

size_t dead_bytes(const Tape& tape) {
  size_t bytes = 0;
  for (const Tape::Entry& entry : tape.slots) {
    if (!(entry.flags & kFresh) && !entry.slot->live) bytes += entry.slot->bytes;
  }
  return bytes;
}

}  // namespace

Queue& queue() {
  static Queue& only = *new Queue;  // the worker may outlive static destructors
  return only;
}

void check_not_lost(const Slot& slot) {
  TORCH_CHECK(!slot.lost, "This \"tvm\" tensor has no value: the op that was to create it was ",
              "dropped after an earlier error. Compute it again.");
}

void Queue::append(const Operator& op, c10::ArrayRef<c10::IValue> arguments,
                   c10::ArrayRef<at::Tensor> created, c10::ArrayRef<Place> places) {
  const char* reason = nullptr;
  {
    Lock lock(mutex_);
    if (!failure_) {  // otherwise this op is about to be dropped anyway
      for (const Place& place : places) check_not_lost(*place.slot);
    }
    tape_->append(op, arguments, created, places);
    if (std::ssize(tape_->nodes) >= settings.max_tape_ops) {
      reason = "tape full";
    } else if (tape_->held_bytes > held_bytes_checked_ + kMostDeadBytes / 2) {
      held_bytes_checked_ = tape_->held_bytes;
      if (dead_bytes(*tape_) > kMostDeadBytes) reason = "memory held by the tape";
    }
  }
  if (reason) flush(reason);
}

std::shared_ptr<Queue::Job> Queue::cut() {
  auto job = std::make_shared<Job>();
  job->tape = std::exchange(tape_, std::make_unique<Tape>(tape_->id + 1));
  held_bytes_checked_ = 0;
  tape_->nodes.reserve(job->tape->nodes.size());
  tape_->slots.reserve(job->tape->slots.size());
  job->tape->cut();
  tape_->structure.reserve(job->tape->structure.size());
  tape_->numbers.reserve(job->tape->numbers.size());
  job->threads = at::get_num_threads();
  return job;
}

void Queue::flush(std::string_view reason) {
  enter_device();
  WithoutGil without_gil;
  Lock lock(mutex_);
  raise_failure();
  if (tape_->nodes.empty()) return;
  TORCH_CHECK(!stopped_, kShutDown);
  metrics.flushes.add(reason);
  // The job takes its place now, so that a hit on another thread cannot overtake its compile.
  const std::shared_ptr<Job> job = jobs_.emplace_back(cut());
  if (!std::exchange(started_, true)) std::thread(&Queue::work, this).detach();
  if ((job->plan = plans_.find(*job->tape))) {
    ++metrics.cache_hits;
    job->ready = true;
    work_ready_.notify_one();
  } else {
    compile(*job, lock);
  }
  if (job->plan && settings.strict) {
    for (const Step& step : job->plan->steps) {
      if (step.kind == Step::kFallback) allow_fallback(job->tape->nodes[step.node].op->name);
    }
  }
  wait_until(lock, [&] { return std::ssize(jobs_) <= settings.max_queued_steps; });
}

// Whatever interrupts the compiler, the job still runs, through ATen: no recorded work is lost.
void Queue::compile(Job& job, Lock& lock) {
  std::shared_ptr<const Plan> plan;
  std::exception_ptr error;
  lock.unlock();
  try {
    plan = compiler_(*job.tape);
    TORCH_INTERNAL_ASSERT(!plan || plan->guards.bind(job.tape->numbers));
  } catch (...) {
    plan = nullptr;
    error = std::current_exception();
  }
  lock.lock();
  if (plan) plans_.insert(*job.tape, plan);
  job.plan = std::move(plan);
  job.ready = true;
  work_ready_.notify_one();
  if (error) {
    lock.unlock();
    std::rethrow_exception(error);
  }
}

void Queue::wait_until(Lock& lock, c10::function_ref<bool()> done) {
  while (!done()) {
    ++idle_tracers;
    const bool finished = progress_.wait_for(lock, kInterruptCheck, done);
    --idle_tracers;
    if (finished) break;
    lock.unlock();
    check_interrupts();
    lock.lock();
  }
  raise_failure();
}

void Queue::raise_failure() {
  if (!failure_) return;
  Failure failure = *std::exchange(failure_, std::nullopt);
  if (!tape_->nodes.empty()) {
    const std::shared_ptr<Job> job = cut();
    drop(*job->tape);
    finished_ = job->tape->id;
    ++failure.dropped_steps;
  }
  failure.raise();
}

void Queue::synchronize(std::string_view reason) { wait_for(position(), reason); }

int64_t Queue::position() {
  enter_device();
  Lock lock(mutex_);
  return tape_->id - tape_->nodes.empty();
}

bool Queue::has_passed(int64_t position) {
  enter_device();
  Lock lock(mutex_);
  if (position < tape_->id) return finished_ >= position;
  lock.unlock();
  flush("event");
  return false;
}

void Queue::wait_for(int64_t position, std::string_view reason) {
  enter_device();
  WithoutGil without_gil;
  Lock lock(mutex_);
  if (position >= tape_->id) {
    lock.unlock();
    flush(reason);
    lock.lock();
  }
  TORCH_CHECK(!stopped_ || finished_ >= position, kShutDown);
  wait_until(lock, [&] { return finished_ >= position; });
}

int64_t Queue::stamp(std::shared_ptr<Time> time) {
  flush("event");
  Lock lock(mutex_);
  if (jobs_.empty()) {
    *time = std::chrono::steady_clock::now();
    return finished_;
  }
  jobs_.back()->times.push_back(std::move(time));
  return jobs_.back()->tape->id;
}

std::optional<Failure> Queue::run(const Job& job) {
  if (at::get_num_threads() != job.threads) at::init_num_threads();
  if (job.plan && job.plan->run(*job.tape, workspace_, job.threads)) return std::nullopt;
  return replay(*job.tape, /*recovering=*/job.plan != nullptr);
}

void Queue::work() {
  Lock lock(mutex_);
  for (;;) {
    work_ready_.wait(lock,
                     [&] { return !held_ && !stopped_ && !jobs_.empty() && jobs_[0]->ready; });
    std::shared_ptr<Job> job = jobs_.front();
    running_ = true;
    lock.unlock();
    std::optional<Failure> failure = run(*job);
    job->tape->slots.clear();  // frees dead inputs before anyone is told
    lock.lock();
    running_ = false;
    failure_ = std::move(failure);
    do {
      const Job& done = *jobs_.front();
      if (&done != job.get()) {
        drop(*done.tape);
        ++failure_->dropped_steps;
      }
      for (const auto& time : done.times) *time = std::chrono::steady_clock::now();
      finished_ = done.tape->id;
      jobs_.pop_front();
    } while (failure_ && !jobs_.empty());
    progress_.notify_all();
  }
}

std::optional<std::string> Queue::shut_down() {
  if (in_bad_fork()) return std::nullopt;
  WithoutGil without_gil;
  Lock lock(mutex_);
  stopped_ = true;
  progress_.wait(lock, [&] { return !running_; });
  return failure_ ? std::optional(failure_->message) : std::nullopt;
}

void Queue::hold(bool held) {
  Lock lock(mutex_);
  held_ = held;
  work_ready_.notify_one();
}

void Queue::clear_plans() {
  Lock lock(mutex_);
  plans_.clear();
}

void Queue::release_workspace() {
  Lock lock(mutex_);
  if (!running_) workspace_ = Block();
}

}  // namespace lazy_tvm
