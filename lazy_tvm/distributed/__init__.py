"""Makes torch.distributed take "tvm" tensors. csrc/distributed records the collectives."""

import torch.distributed

from lazy_tvm.distributed import batch_norm, groups


def register() -> None:
    if torch.distributed.is_available():
        groups.register()
        batch_norm.register()
