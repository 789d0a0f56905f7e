// Spreads a kernel's tasks over threads.
//
// The tracing thread competes for the same cores, so a helper may be descheduled at any time.
// OpenMP's barrier would wait for it. Here whoever is running takes the work, and the caller
// waits only for tasks that have been started.
#pragma once

#include <c10/util/FunctionRef.h>

#include <array>
#include <atomic>
#include <cstdint>

namespace lazy_tvm {

// How many threads are blocked until the worker gets further, and so leave their cores free.
inline std::atomic<int> idle_tracers{0};

class ThreadPool {
 public:
  using Body = c10::function_ref<void(int64_t, int64_t)>;

  // Calls `body` on ranges that cover [0, tasks). One caller at a time. Never destroyed.
  void run(int64_t tasks, int64_t cost, int threads, Body body);

 private:
  static constexpr int kMostThreads = 256;

  // Each thread starts on a share of its own, so consecutive kernels find their rows in its cache.
  struct alignas(64) Share {
    std::atomic<int64_t> next;
    int64_t end;
  };

  void help(int id);
  void work(int id);

  std::array<Share, kMostThreads> shares_;
  const Body* body_ = nullptr;
  int64_t grain_ = 1;
  int sharing_ = 0;
  int started_ = 1;

  alignas(64) std::atomic<uint32_t> round_{0};  // odd while helpers may join
  std::atomic<int> sleeping_{0};
  alignas(64) std::atomic<int> inside_{0};
};

}  // namespace lazy_tvm
