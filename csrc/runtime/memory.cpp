#include "runtime/memory.h"

#include <c10/util/Exception.h>

#include <algorithm>
#include <bit>
#include <mutex>
#include <unordered_map>
#include <vector>

#include "runtime/process.h"

namespace lazy_tvm {
namespace {

// Spare blocks may hold this much, or as much as is in use, before all are given back.
constexpr size_t kSpareAllowance = size_t{64} << 20;

struct Pool {
  std::mutex mutex;
  std::unordered_map<size_t, std::vector<Address>> spare;
  MemoryFigures figures;

  void release_spare() {
    for (auto& [bytes, addresses] : spare) {
      for (Address address : addresses) target().release(address);
    }
    spare.clear();
    figures.reserved = figures.allocated;
  }
};

Pool& pool = *new Pool;  // outlives every tensor

// Sixteen classes for each power of two: similar sizes share blocks and waste a sixteenth at most.
size_t size_class(size_t bytes) {
  const size_t step = std::max<size_t>(64, std::bit_floor(bytes) / 16);
  return std::max(step, (bytes + step - 1) / step * step);
}

}  // namespace

Block::Block(size_t bytes) : bytes_(size_class(bytes)) {
  std::lock_guard lock(pool.mutex);
  MemoryFigures& figures = pool.figures;
  if (auto found = pool.spare.find(bytes_); found != pool.spare.end() && !found->second.empty()) {
    address_ = found->second.back();
    found->second.pop_back();
  } else {
    if (figures.reserved - figures.allocated > std::max(kSpareAllowance, figures.allocated)) {
      pool.release_spare();
    }
    address_ = target().allocate(bytes_);
    if (!address_) {
      pool.release_spare();
      address_ = target().allocate(bytes_);
    }
    TORCH_CHECK_WITH(OutOfMemoryError, address_, "out of memory: could not allocate ", bytes,
                     " bytes on the \"tvm\" device, where ", figures.allocated, " are in use");
    figures.reserved += bytes_;
    figures.peak_reserved = std::max(figures.peak_reserved, figures.reserved);
  }
  figures.allocated += bytes_;
  figures.peak_allocated = std::max(figures.peak_allocated, figures.allocated);
}

Block::~Block() {
  if (!address_ || in_bad_fork()) return;
  std::lock_guard lock(pool.mutex);
  pool.spare[bytes_].push_back(address_);
  pool.figures.allocated -= bytes_;
}

MemoryFigures memory_figures() {
  std::lock_guard lock(pool.mutex);
  return pool.figures;
}

void reset_peak_memory() {
  std::lock_guard lock(pool.mutex);
  pool.figures.peak_allocated = pool.figures.allocated;
  pool.figures.peak_reserved = pool.figures.reserved;
}

void release_spare_memory() {
  std::lock_guard lock(pool.mutex);
  pool.release_spare();
}

}  // namespace lazy_tvm
