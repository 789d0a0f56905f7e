"""Train a classifier with DistributedDataParallel, and resume from a checkpoint after a restart.

torchrun --standalone --nproc-per-node 2 examples/ddp.py --checkpoint ddp.pt
"""

import argparse
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

import lazy_tvm

BATCH, FEATURES, CLASSES = 240, 32, 10
SAVE_EVERY = 20


def own_share(step: int) -> tuple[Tensor, Tensor]:
    """This rank's rows of a synthetic batch, which depends on the step alone."""
    generator = torch.Generator().manual_seed(step)
    x = torch.randn(BATCH, FEATURES, generator=generator)
    x = x.chunk(dist.get_world_size())[dist.get_rank()]
    return x.to("tvm"), x[:, :CLASSES].argmax(1).to("tvm")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--checkpoint", type=Path, help="a file to save to, and to resume from")
    options = parser.parse_args()

    dist.init_process_group()
    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(FEATURES, 128), nn.GELU(), nn.Linear(128, CLASSES)).to("tvm")
    optimizer = torch.optim.AdamW(net.parameters(), lr=1e-2)
    done = 0
    if options.checkpoint and options.checkpoint.exists():
        saved = torch.load(options.checkpoint)
        net.load_state_dict(saved["net"])
        optimizer.load_state_dict(saved["optimizer"])
        done = saved["done"]
        if dist.get_rank() == 0:
            print(f"resuming after step {done}", flush=True)
    model = DistributedDataParallel(net)

    for step in range(done + 1, options.steps + 1):
        x, y = own_share(step)
        loss = F.cross_entropy(model(x), y)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        loss = loss.detach()
        dist.all_reduce(loss, dist.ReduceOp.AVG)
        lazy_tvm.mark_step()

        if step % SAVE_EVERY == 0 and dist.get_rank() == 0:
            print(f"step {step}: loss {loss.item():.4f}", flush=True)
            if options.checkpoint:
                state = {"net": net.state_dict(), "optimizer": optimizer.state_dict(), "done": step}
                partial = options.checkpoint.with_suffix(".partial")
                torch.save(state, partial)
                partial.replace(options.checkpoint)

    lazy_tvm.synchronize()
    if dist.get_rank() == 0:
        print(lazy_tvm.metrics())
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
