#include "device/generator.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>

#include <bit>
#include <cstring>

#include "device/slot.h"

namespace lazy_tvm {
namespace {

class Generator final : public c10::GeneratorImpl {
 public:
  explicit Generator(Draws state)
      : GeneratorImpl(kDevice, c10::DispatchKeySet(c10::DispatchKey::PrivateUse1)), state_(state) {}

  static c10::DeviceType device_type() { return kDevice.type(); }

  void set_current_seed(uint64_t seed) override { state_ = {seed, 0}; }
  uint64_t current_seed() const override { return state_.seed; }
  void set_offset(uint64_t offset) override { state_.counter = offset; }
  uint64_t get_offset() const override { return state_.counter; }

  uint64_t seed() override {
    set_current_seed(c10::detail::getNonDeterministicRandom());
    return state_.seed;
  }

  // Sixteen bytes, laid out as CUDA's, which DTensor relies on.
  c10::intrusive_ptr<c10::TensorImpl> get_state() const override {
    const at::TensorBase bytes = at::detail::empty_cpu({sizeof(Draws)}, c10::kByte);
    std::memcpy(bytes.mutable_data_ptr(), &state_, sizeof(Draws));
    return bytes.getIntrusivePtr();
  }

  void set_state(const c10::TensorImpl& state) override {
    at::detail::check_rng_state(state);
    TORCH_CHECK(state.numel() == sizeof(Draws), "The RNG state of the \"tvm\" device is ",
                sizeof(Draws), " bytes, but this one has ", state.numel());
    std::memcpy(&state_, state.data(), sizeof(Draws));
  }

 private:
  Generator* clone_impl() const override { return new Generator(state_); }

  Draws state_;
};

}  // namespace

at::Generator new_generator() {
  return at::make_generator<Generator>(Draws{c10::default_rng_seed_val, 0});
}

const at::Generator& default_generator() {
  static const auto& generator = *new at::Generator(
      at::make_generator<Generator>(Draws{c10::detail::getNonDeterministicRandom(), 0}));
  return generator;
}

Draws reserve_draws(const std::optional<at::Generator>& generator, uint64_t count) {
  auto* state = at::get_generator_or_default<Generator>(generator, default_generator());
  std::lock_guard lock(state->mutex_);
  const Draws draws{state->current_seed(), state->get_offset()};
  state->set_offset(draws.counter + count);
  return draws;
}

at::Generator host_generator(const std::optional<at::Generator>& generator) {
  const auto [seed, counter] = reserve_draws(generator, 1);
  return at::detail::createCPUGenerator(random_bits(seed, counter));
}

uint64_t random_bits(uint64_t seed, uint64_t counter) {
  constexpr int kRotations[] = {13, 15, 26, 6, 17, 29, 16, 24};
  const uint32_t low = seed, high = seed >> 32;
  const uint32_t keys[] = {low, high, low ^ high ^ 0x1BD11BDA};
  uint32_t a = static_cast<uint32_t>(counter) + keys[0];
  uint32_t b = static_cast<uint32_t>(counter >> 32) + keys[1];
  for (uint32_t round = 0; round < 20; ++round) {
    a += b;
    b = std::rotl(b, kRotations[round % 8]) ^ a;
    if (round % 4 == 3) {
      const uint32_t injection = round / 4 + 1;
      a += keys[injection % 3];
      b += keys[(injection + 1) % 3] + injection;
    }
  }
  return uint64_t{b} << 32 | a;
}

}  // namespace lazy_tvm
