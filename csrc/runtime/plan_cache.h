// Plans in memory, found by a tape's structure and checked against its numbers.
#pragma once

#include <list>
#include <memory>
#include <unordered_map>

#include "record/tape.h"
#include "runtime/plan.h"

namespace lazy_tvm {

// Not thread-safe: the queue's lock guards it.
class PlanCache {
 public:
  // On a hit the tape's numbers are bound to the plan's guards.
  std::shared_ptr<const Plan> find(Tape& tape);
  void insert(const Tape& tape, std::shared_ptr<const Plan> plan);
  void clear();

 private:
  struct Entry {
    Hash key;
    std::vector<int64_t> structure;
    std::shared_ptr<const Plan> plan;
  };

  std::list<Entry> recent_;  // most recently used first
  std::unordered_multimap<Hash, std::list<Entry>::iterator, Hash::Bucket> by_key_;
};

}  // namespace lazy_tvm
