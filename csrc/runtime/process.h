// Living inside a Python process: forks, the GIL and Ctrl-C.
//
// Note [Locks and the GIL]
// Never take the GIL while holding one of our locks, and never wait while holding the GIL.
#pragma once

namespace lazy_tvm {

// A child forked after the device was used has no worker, and its locks may be held for ever.
bool in_bad_fork();
// Call on every way into the device; throws in such a child.
void enter_device();

// Lets go of the GIL, if this thread holds it, for as long as it lives.
class WithoutGil {
 public:
  WithoutGil();
  WithoutGil(const WithoutGil&) = delete;
  ~WithoutGil();

 private:
  void* state_ = nullptr;
};

// Throws if the user has pressed Ctrl-C. Takes the GIL.
void check_interrupts();

}  // namespace lazy_tvm
