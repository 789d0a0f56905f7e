// Ops that cannot be recorded run at once, through ATen on the host.
#pragma once

#include <string>

#include "record/operator.h"

namespace lazy_tvm {

// Flushes, runs the op on the caller's thread, and leaves its results on the stack.
void fall_back(const Operator& op, torch::jit::Stack& stack);

// Throws under LAZY_TVM_STRICT.
void allow_fallback(const std::string& op);

}  // namespace lazy_tvm
