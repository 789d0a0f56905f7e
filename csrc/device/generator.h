// Random state: a seed and a counter, taken when an op is recorded.
#pragma once

#include <ATen/core/Generator.h>

#include <optional>

namespace lazy_tvm {

const at::Generator& default_generator();
at::Generator new_generator();

struct Draws {
  uint64_t seed, counter;
};

// Claims `count` counters from a generator, or from the default one.
Draws reserve_draws(const std::optional<at::Generator>& generator, uint64_t count);

// A CPU generator that follows from the next draw, for a random op that falls back.
at::Generator host_generator(const std::optional<at::Generator>& generator);

// Threefry-2x32 with 20 rounds (Salmon et al., "Parallel random numbers: as easy as 1, 2, 3").
// lazy_tvm/targets/cpu/scalar_ops.py computes the same function in kernels.
uint64_t random_bits(uint64_t seed, uint64_t counter);

}  // namespace lazy_tvm
