// Refusing a bad call at once. Found by the worker, it would cost the process group.
#pragma once

#include <ATen/core/function_schema.h>
#include <ATen/core/ivalue.h>

#include <vector>

namespace lazy_tvm {

// Those of one argument of a c10d op, which may be a list of lists.
std::vector<at::Tensor> tensors_in(const c10::IValue& argument);

// Whether the op cuts a tensor into one equal piece for each rank, whatever its shape.
bool works_on_flat_tensors(const c10::FunctionSchema& schema);

void check_collective(const c10::FunctionSchema& schema, c10::ArrayRef<c10::IValue> arguments,
                      int64_t rank, int64_t ranks);

}  // namespace lazy_tvm
