#include "runtime/thread_pool.h"

#include <algorithm>
#include <chrono>
#include <thread>

namespace lazy_tvm {
namespace {

// A kernel is shared only when that saves more than the hand-over costs.
constexpr int64_t kLeastCostPerThread = 4'000;
// While Python is tracing, smaller kernels than this leave it a core.
constexpr int64_t kCostWorthTheTracersCore = 300'000;
// Pieces are short enough to balance the threads, and long enough to hide claiming them.
constexpr int64_t kCostOfAPiece = 8'000;
constexpr auto kSpin = std::chrono::microseconds(100);

void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

template <typename Ready>
bool spin_until(Ready ready) {
  const auto deadline = std::chrono::steady_clock::now() + kSpin;
  do {
    for (int i = 0; i < 32; ++i) {
      if (ready()) return true;
      relax();
    }
  } while (std::chrono::steady_clock::now() < deadline);
  return false;
}

}  // namespace

void ThreadPool::run(int64_t tasks, int64_t cost, int threads, Body body) {
  if (idle_tracers.load(std::memory_order_relaxed) == 0 && cost < kCostWorthTheTracersCore) {
    --threads;
  }
  int sharing = std::min<int64_t>({threads, tasks, cost / kLeastCostPerThread, kMostThreads});
  if (sharing <= 1) return body(0, tasks);

  try {
    for (; started_ < sharing; ++started_) std::thread(&ThreadPool::help, this, started_).detach();
  } catch (const std::exception&) {
    sharing = started_;  // a launch must not fail: its plan may have begun to commit
  }
  for (int id = 0; id < sharing; ++id) {
    shares_[id].next.store(tasks * id / sharing, std::memory_order_relaxed);
    shares_[id].end = tasks * (id + 1) / sharing;
  }
  body_ = &body;
  sharing_ = sharing;
  grain_ = std::max<int64_t>(1, tasks / std::max<int64_t>(cost / kCostOfAPiece, sharing));

  ++round_;
  if (sleeping_ > 0) round_.notify_all();
  work(0);
  ++round_;
  if (spin_until([&] { return inside_ == 0; })) return;
  for (int inside = inside_; inside != 0; inside = inside_) inside_.wait(inside);
}

void ThreadPool::work(int id) {
  for (int step = 0; step < sharing_; ++step) {
    Share& share = shares_[(id + step) % sharing_];
    for (;;) {
      const int64_t begin = share.next.fetch_add(grain_, std::memory_order_relaxed);
      if (begin >= share.end) break;
      (*body_)(begin, std::min(begin + grain_, share.end));
    }
  }
}

void ThreadPool::help(int id) {
  uint32_t seen = 0;
  for (;;) {
    if (!spin_until([&] { return round_ != seen; })) {
      ++sleeping_;
      round_.wait(seen);
      --sleeping_;
    }
    seen = round_;
    if (seen % 2 == 0) continue;
    ++inside_;
    if (round_ == seen && id < sharing_) work(id);
    if (--inside_ == 0) inside_.notify_one();
  }
}

}  // namespace lazy_tvm
