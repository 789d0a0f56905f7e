// The one kernel behind every op that has a lowering.
#pragma once

#include <string>
#include <vector>

#include "record/operator.h"

namespace lazy_tvm {

// Appends the op to the tape, and replaces its arguments on the stack with unfilled results.
void record(const Operator& op, torch::jit::Stack& stack);

// Sends these ops, named as "aten::add.Tensor", to the recorder. Registering each by name also
// keeps composite kernels from taking it apart first.
void record_ops(const std::vector<std::string>& names);

// Raises CUDA's error for a CPU tensor among device ones, and uploads the indices that may be so.
void check_devices(const Operator& op, c10::IValue* arguments);

}  // namespace lazy_tvm
