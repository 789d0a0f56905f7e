#pragma once

#include <bit>
#include <cstddef>
#include <cstdint>
#include <string_view>

namespace lazy_tvm {

// A 128-bit running hash that is the same in every process.
struct Hash {
  uint64_t low = 0x243F6A8885A308D3, high = 0x13198A2E03707344;

  void add(uint64_t word) {
    low = (std::rotl(low, 23) ^ word) * 0x9E3779B97F4A7C15;
    low ^= low >> 32;
    high = (std::rotl(high, 41) + word + low) * 0xD6E8FEB86659FD93;
    high ^= high >> 29;
  }

  void add(std::string_view text) {
    add(text.size());
    for (char letter : text) add(static_cast<uint8_t>(letter));
  }

  bool operator==(const Hash&) const = default;

  struct Bucket {
    size_t operator()(const Hash& hash) const { return hash.high; }
  };
};

}  // namespace lazy_tvm
