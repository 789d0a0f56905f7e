// Devices, streams and events. There is one device, and all its streams run in program order.
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include "device/storage.h"
#include "record/shapes.h"
#include "runtime/queue.h"

namespace lazy_tvm {
namespace {

struct Event {
  int64_t position = 0;
  std::shared_ptr<Queue::Time> time;
};

thread_local c10::StreamId current_stream = 0;
std::atomic<c10::StreamId> last_stream{0};

c10::Stream stream(c10::StreamId id) { return c10::Stream(c10::Stream::UNSAFE, kDevice, id); }

class Guard final : public c10::impl::DeviceGuardImplInterface {
 public:
  c10::DeviceType type() const override { return kDevice.type(); }
  c10::DeviceIndex deviceCount() const noexcept override { return 1; }
  c10::Device getDevice() const override { return kDevice; }
  void setDevice(c10::Device device) const override { check_device(device); }
  void uncheckedSetDevice(c10::Device) const noexcept override {}

  c10::Device exchangeDevice(c10::Device device) const override {
    check_device(device);
    return kDevice;
  }

  // The dtypes that kernels handle. The others can be stored, and their ops fall back.
  c10::DeviceCapability getDeviceCapability(c10::Device device) const override {
    check_device(device);
    c10::DeviceCapability capability;
    capability.capability_data.capability_bits = 0;
    for (int dtype = 0; dtype < c10::NumScalarTypes; ++dtype) {
      const uint64_t compiled = is_compilable(static_cast<c10::ScalarType>(dtype));
      capability.capability_data.capability_bits |= compiled << dtype;
    }
    return capability;
  }

  c10::Stream getStream(c10::Device device) const override {
    check_device(device);
    return stream(current_stream);
  }

  c10::Stream getDefaultStream(c10::Device) const override { return stream(0); }

  c10::Stream getNewStream(c10::Device device, int) const override {
    check_device(device);
    return stream(++last_stream);
  }

  c10::Stream getStreamFromGlobalPool(c10::Device device, bool) const override {
    return getNewStream(device, 0);
  }

  c10::Stream exchangeStream(c10::Stream next) const override {
    return stream(std::exchange(current_stream, next.id()));
  }

  bool queryStream(const c10::Stream&) const override {
    return queue().has_passed(queue().position());
  }

  void synchronizeStream(const c10::Stream&) const override { queue().synchronize("synchronize"); }

  void synchronizeDevice(c10::DeviceIndex index) const override {
    check_device({kDevice.type(), index});
    queue().synchronize("synchronize");
  }

  // Only an event that keeps time has to cut the graph.
  void record(void** handle, const c10::Stream&, c10::DeviceIndex,
              c10::EventFlag flag) const override {
    if (!*handle) *handle = new Event;
    Event& event = *static_cast<Event*>(*handle);
    if (flag == c10::EventFlag::BACKEND_DEFAULT) {
      event.time = std::make_shared<Queue::Time>();
      event.position = queue().stamp(event.time);
    } else {
      event.position = queue().position();
    }
  }

  void block(void*, const c10::Stream&) const override {}

  bool queryEvent(void* event) const override {
    return !event || queue().has_passed(static_cast<Event*>(event)->position);
  }

  void synchronizeEvent(void* event) const override {
    if (event) queue().wait_for(static_cast<Event*>(event)->position, "event");
  }

  double elapsedTime(void* first, void* second, c10::DeviceIndex) const override {
    const auto time = [&](void* handle) {
      const auto* event = static_cast<Event*>(handle);
      TORCH_CHECK(event && event->time, "Both events must be recorded, with enable_timing=True");
      synchronizeEvent(handle);
      return *event->time;
    };
    return std::chrono::duration<double, std::milli>(time(second) - time(first)).count();
  }

  void destroyEvent(void* event, c10::DeviceIndex) const noexcept override {
    delete static_cast<Event*>(event);
  }
};

C10_REGISTER_GUARD_IMPL(PrivateUse1, Guard)

}  // namespace
}  // namespace lazy_tvm
