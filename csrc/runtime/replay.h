// Running recorded ops through ATen on the host.
#pragma once

#include <optional>
#include <string>

#include "record/tape.h"
#include "runtime/target.h"

namespace lazy_tvm {

// Device memory as a CPU tensor: the memory itself where the host can touch it, otherwise a copy.
class HostView {
 public:
  HostView(Address first, c10::ScalarType dtype, c10::IntArrayRef sizes, c10::IntArrayRef strides);

  const at::Tensor& tensor() const { return tensor_; }
  // Makes the device see what was written to tensor().
  void write_back() const;
  void assign(const at::Tensor& values) const;

 private:
  Address first_;
  size_t bytes_;
  at::Tensor tensor_;
};

// Returns the op's new tensors, in the tape's order.
std::vector<at::Tensor> call_on_host(const Operator& op, Tape::Call& call);

struct Failure {
  enum Kind { kRuntime, kIndex, kValue, kMemory };

  [[noreturn]] void raise() const;

  Kind kind;
  std::string message;
  // What the dropped ops of the failed tape were to create.
  std::vector<SlotRef> unfilled;
  int64_t dropped_steps = 0;
};

// Runs a tape op by op. If one fails it writes nothing, and the rest are dropped.
// `recovering` says that this follows a failed plan, rather than standing in for a missing one.
std::optional<Failure> replay(const Tape& tape, bool recovering, c10::function_ref<void()> pause);

// Marks as lost what a tape was to create.
void drop(const Tape& tape);

// Raises if an op about to be recorded needs what is lost. A lost storage that it overwrites whole
// becomes a fresh one instead.
void revive_or_raise(const Operator& op, c10::ArrayRef<c10::IValue> arguments);

void check_not_lost(const Slot& slot);

}  // namespace lazy_tvm
