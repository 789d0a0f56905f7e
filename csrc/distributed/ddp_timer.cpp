// DistributedDataParallel warns of a device that has no timer for its statistics.
#include <c10/core/Device.h>
#include <c10/util/Registry.h>

#include <optional>
#include <torch/csrc/distributed/c10d/reducer_timer.hpp>

namespace c10d {
namespace {

// Forward and backward are parts of one plan, so neither has a time of its own to report.
class NoTimer final : public Timer {
 public:
  explicit NoTimer(c10::Device) {}
  std::optional<int64_t> measureDifference(Event, Event) override { return std::nullopt; }
};

C10_REGISTER_TYPED_CLASS(TimerRegistry, c10::kPrivateUse1, NoTimer)

}  // namespace
}  // namespace c10d
