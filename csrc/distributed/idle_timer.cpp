#include "distributed/idle_timer.h"

#include <algorithm>
#include <thread>

#include "runtime/queue.h"
#include "runtime/settings.h"

namespace lazy_tvm {
namespace {

using Clock = std::chrono::steady_clock;

constexpr auto kTick = std::chrono::milliseconds(50);
// A loop that polls may record an op now and then, so there is a limit for a growing tape too.
constexpr int kPatienceWhileGrowing = 20;

std::atomic<int64_t> watched{0};

void watch() {
  int64_t position = 0;
  size_t length = 0;
  Clock::time_point since, last_growth;
  for (;;) {
    std::this_thread::sleep_for(kTick);
    const Clock::time_point now = Clock::now();
    if (const int64_t latest = watched; latest != position) {
      position = latest;
      since = last_growth = now;
    }
    const size_t ops = queue().unflushed_ops(position);
    if (std::exchange(length, ops) != ops) last_growth = now;
    const std::chrono::milliseconds limit(settings.collective_idle_ms);
    if (ops && (now - last_growth >= limit || now - since >= limit * kPatienceWhileGrowing)) {
      queue().flush_for_peers("idle");
    }
  }
}

}  // namespace

void flush_when_idle(int64_t position) {
  if (watched.exchange(position) == 0) std::thread(watch).detach();
}

}  // namespace lazy_tvm
