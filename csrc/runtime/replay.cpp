#include "runtime/replay.h"

#include <ATen/EmptyTensor.h>
#include <ATen/ops/from_blob.h>

#include <set>

#include "distributed/hooks.h"
#include "runtime/metrics.h"

namespace lazy_tvm {

HostView::HostView(Address first, c10::ScalarType dtype, c10::IntArrayRef sizes,
                   c10::IntArrayRef strides)
    : first_(first), bytes_(span(sizes, strides) * c10::elementSize(dtype)) {
  if (void* memory = bytes_ ? target().host_pointer(first) : nullptr) {
    tensor_ = at::from_blob(memory, sizes, strides, at::dtype(dtype));
    bytes_ = 0;  // nothing to copy, in either direction
  } else {
    tensor_ = at::detail::empty_strided_cpu(sizes, strides, dtype);
    if (bytes_) target().download(tensor_.mutable_data_ptr(), first, bytes_);
  }
}

void HostView::write_back() const {
  if (bytes_) target().upload(first_, tensor_.const_data_ptr(), bytes_);
}

void HostView::assign(const at::Tensor& values) const {
  if (tensor_.numel() == 0) return;
  tensor_.copy_(values.reshape(tensor_.sizes()));
  write_back();
}

std::vector<at::Tensor> call_on_host(const Operator& op, Tape::Call& call) {
  call_on(c10::kCPU, op.handle, call.arguments);
  std::vector<at::Tensor> created;
  for (size_t i = 0; i < call.arguments.size(); ++i) {
    const c10::IValue& result = call.arguments[i];
    if (op.returned_argument[i] >= 0) continue;
    for (const c10::IValue& item : result.isList() ? result.toListRef() : c10::ArrayRef(result)) {
      const bool wanted = call.created.at(created.size()).slot >= 0;
      created.push_back(wanted ? item.toTensor() : at::Tensor());
    }
  }
  return created;
}

void Failure::raise() const {
  const std::string text = c10::str(
      message, "\nThis op ran after its call had returned. It was dropped with every op after it (",
      dropped_steps, dropped_steps == 1 ? " later step" : " later steps",
      " too); tensors that existed before keep their values.");
  TORCH_CHECK_INDEX(kind != kIndex, text);
  TORCH_CHECK_VALUE(kind != kValue, text);
  TORCH_CHECK_WITH(OutOfMemoryError, kind != kMemory, text);
  TORCH_CHECK(false, text);
}

namespace {

Failure describe(const Operator& op, const std::exception& error) {
  const auto* torch_error = dynamic_cast<const c10::Error*>(&error);
  const std::string message = torch_error ? torch_error->msg() : error.what();
  Failure::Kind kind = Failure::kRuntime;
  if (dynamic_cast<const c10::IndexError*>(&error)) kind = Failure::kIndex;
  if (dynamic_cast<const c10::ValueError*>(&error)) kind = Failure::kValue;
  if (dynamic_cast<const c10::OutOfMemoryError*>(&error) ||
      dynamic_cast<const std::bad_alloc*>(&error) ||
      message.find("can't allocate memory") != message.npos) {
    kind = Failure::kMemory;
  }
  return {kind, op.name + ": " + message};
}

// Returns the slots that the op used, and whether it wrote each.
std::vector<std::pair<int64_t, bool>> replay_op(const Tape& tape, size_t node, bool recovering) {
  std::vector<std::pair<int64_t, bool>> used;
  const auto view = [&](const TensorOperand& operand) {
    Slot& slot = *tape.slots[operand.slot].slot;
    used.emplace_back(operand.slot, operand.written);
    if (operand.written) slot.forget_packed();
    const Address first = slot.address() + operand.offset * c10::elementSize(operand.dtype);
    return HostView(first, operand.dtype, operand.sizes, operand.strides);
  };
  std::vector<HostView> written;
  bool may_fail = recovering;
  Tape::Call call = tape.decode(node, [&](const TensorOperand& operand) {
    may_fail |= c10::isIntegralType(operand.dtype, /*includeBool=*/false);
    return operand.written ? written.emplace_back(view(operand)).tensor() : view(operand).tensor();
  });
  // ATen finds a bad index or divisor only after it has written the elements before it.
  std::vector<std::pair<at::Tensor, at::Tensor>> saved;
  for (size_t i = 0; may_fail && i < written.size(); ++i) {
    const at::Tensor& tensor = written[i].tensor();
    const at::Tensor memory = tensor.as_strided({span(tensor.sizes(), tensor.strides())}, {1});
    saved.emplace_back(memory, memory.clone());
  }
  std::vector<at::Tensor> created;
  try {
    created = call_on_host(*tape.nodes[node].op, call);
  } catch (const std::exception&) {
    for (const auto& [memory, before] : saved) memory.copy_(before);
    throw;
  }
  for (const HostView& operand : written) operand.write_back();
  for (size_t i = 0; i < created.size(); ++i) {
    if (created[i].defined()) view(call.created[i]).assign(created[i]);
  }
  return used;
}

bool ignores_contents(const Operator& op, size_t argument) {
  static const std::set<std::string> overwriting = {
      "aten.copy_",          "aten.fill_",    "aten.zero_",   "aten._foreach_copy_",
      "aten._foreach_zero_", "aten.uniform_", "aten.normal_", "aten.bernoulli_",
      "aten.exponential_",   "aten.random_"};
  return op.handle.schema().arguments()[argument].is_out() ||
         (argument == 0 && overwriting.contains(op.name));
}

}  // namespace

std::optional<Failure> replay(const Tape& tape, bool recovering, c10::function_ref<void()> pause) {
  PlainDispatch plain;
  std::vector<bool> filled(tape.slots.size());
  for (size_t node = 0; node < tape.nodes.size(); ++node) {
    const Operator& op = *tape.nodes[node].op;
    pause();
    try {
      for (const auto& [index, written] : replay_op(tape, node, recovering)) {
        const Tape::Entry& entry = tape.slots[index];
        if (written) filled[index] = true;
        if (entry.last_node == node && !(entry.flags & kLive)) entry.slot->release_memory();
      }
    } catch (const std::exception& error) {
      Failure failure = describe(op, error);
      abandon_collectives(tape, node);
      for (size_t i = 0; i < filled.size(); ++i) {
        const Tape::Entry& entry = tape.slots[i];
        if ((entry.flags & kFresh) && (entry.flags & kWritten) && !filled[i]) {
          failure.unfilled.push_back(entry.slot);
        }
      }
      return failure;
    }
    if (is_collective(op)) continue;  // it counts itself
    if (recovering) {
      ++metrics.recovered_ops;
    } else {
      metrics.fallbacks.add(op.name);
    }
  }
  return std::nullopt;
}

void drop(const Tape& tape) {
  abandon_collectives(tape);
  for (const Tape::Entry& entry : tape.slots) {
    if ((entry.flags & kFresh) && (entry.flags & kWritten)) entry.slot->lost = true;
  }
}

void revive_or_raise(const Operator& op, c10::ArrayRef<c10::IValue> arguments) {
  std::vector<Slot*> revived;
  for (size_t i = 0; i < arguments.size(); ++i) {
    for_each_tensor(arguments[i], [&](const at::Tensor& tensor) {
      if (!tensor.is_privateuseone()) return;
      Slot& slot = *place_of(tensor).slot;
      const bool whole = tensor.nbytes() == slot.bytes && tensor.is_non_overlapping_and_dense();
      if (slot.lost && whole && ignores_contents(op, i)) return revived.push_back(&slot);
      check_not_lost(slot);
    });
  }
  for (Slot* slot : revived) slot->lost = slot->touched = false;
}

void check_not_lost(const Slot& slot) {
  TORCH_CHECK(!slot.lost, "This \"tvm\" tensor has no value: the op that was to create it was ",
              "dropped after an earlier error. Compute it again, or overwrite all of it.");
}

}  // namespace lazy_tvm
