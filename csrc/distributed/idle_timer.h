// A rank may record a collective, and then wait outside PyTorch for a peer that needs it.
#pragma once

#include <cstdint>

namespace lazy_tvm {

// Has the tape at this position flushed if the program stops adding to it.
void flush_when_idle(int64_t position);

}  // namespace lazy_tvm
