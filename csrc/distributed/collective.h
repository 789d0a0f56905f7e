// One call of a c10d op, as the worker sees it. See Note [Collectives on the tape].
#pragma once

#include <chrono>
#include <memory>
#include <mutex>
#include <string>
#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>
#include <vector>

#include "record/operator.h"
#include "runtime/memory.h"

namespace lazy_tvm {

using Group = c10::intrusive_ptr<c10d::ProcessGroup>;

// The tape's two ops. Each takes a `Collective`, then the tensors that it sends or receives.
const Operator& start_op();
const Operator& finish_op();

// Closes a group's connections, so that its peers fail at once and no later call can be matched
// with an earlier one of theirs.
void break_group(const Group& group, const std::string& reason);
// Empty for a group that works.
std::string why_broken(const Group& group);
void forget_unused_groups();

// It holds none of the program's tensors, since dropping one may need the GIL.
class Collective : public torch::CustomClassHolder {
 public:
  // A contiguous stand-in for one tensor of the call.
  struct Part {
    c10::ScalarType dtype;
    std::vector<int64_t> sizes;
    bool sent, received;
    std::shared_ptr<Block> memory;
    at::Tensor tensor;  // what the process group works on

    size_t bytes() const;
    Address address();
  };

  // `arguments` has an undefined tensor in the place of each part.
  Collective(c10::OperatorHandle op, std::string name, torch::jit::Stack arguments, Group group,
             std::vector<Part> parts);

  Part& sent(size_t index) { return parts_[sent_.at(index)]; }
  Part& received(size_t index) { return parts_[received_.at(index)]; }

  // These act once, and raise the same error if called again after one.
  void start();
  void finish();
  // Frees what was received, once no replay can need it.
  void release();
  void abandon(const std::string& reason);

  // For the program's threads. The last two need the start to have run.
  bool has_started() const;
  bool has_finished() const;
  bool has_arrived() const;
  std::string error() const;
  void wait(std::chrono::milliseconds timeout);
  int source() const;

  bool is_point_to_point() const;
  const std::string name;  // "c10d.allreduce_"

 private:
  void attempt(c10::function_ref<void()> action);

  const c10::OperatorHandle op_;
  torch::jit::Stack arguments_;
  std::vector<Part> parts_;
  std::vector<size_t> sent_, received_;
  bool released_ = false;

  mutable std::mutex mutex_;  // guards the rest, and is never held while waiting
  Group group_;               // until it has finished
  c10::intrusive_ptr<c10d::Work> work_;
  bool started_ = false, arrived_ = false, finished_ = false;
  int source_ = -1;
  std::string error_;
};

// Calls `replace` on each tensor in a c10d op's argument, which may be a list of lists.
c10::IValue map_nested(const c10::IValue& value,
                       c10::function_ref<at::Tensor(const at::Tensor&)> replace);

}  // namespace lazy_tvm
