#!/usr/bin/env python3
"""Time DistributedDataParallel on lazy_tvm beside eager, and check that the results agree.

    ddp.py                          two ranks on train_gpt2, sharing out this machine's cores
    ddp.py train_mlp --need 1.3     exit 1 unless lazy_tvm is this much faster

Each rank holds both models, and times them in alternating bursts with the same threads, so that a
noisy machine slows both alike. A step copies a fresh batch to the device; a burst ends by reading
the last loss on the host. The run fails if lazy_tvm's first losses, or what training did to its
weights, differ from eager's, or if it falls back, or compiles after the warm-up.
"""

import argparse
import copy
import os
import statistics
import sys
import tempfile
import time

import torch
import torch.distributed as dist
from compare import TOLERANCE, WARM_STEPS
from torch.nn.parallel import DistributedDataParallel
from workloads import WORKLOADS

import lazy_tvm

BURST_STEPS = 5


class Trainer:
    def __init__(self, workload, device):
        self.device = device
        self.model = DistributedDataParallel(copy.deepcopy(workload.model).to(device))
        self.optimizer = workload.make_optimizer(self.model.parameters())

    def step(self, batch):
        loss = self.model(*(x.to(self.device) for x in batch))
        loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        for group in self.optimizer.param_groups:
            group["lr"] *= 0.999
        loss = loss.detach()
        if self.device == "tvm":
            lazy_tvm.mark_step()
        return loss

    def burst(self, batches):
        """Milliseconds a step, until the slowest rank is done."""
        dist.barrier()
        start = time.perf_counter()
        for k in range(BURST_STEPS):
            loss = self.step(batches[k % len(batches)])
        loss.cpu()
        dist.barrier()
        return (time.perf_counter() - start) / BURST_STEPS * 1e3


def weights(model):
    return torch.cat([x.detach().cpu().flatten() for x in model.parameters()])


def run_rank(rank, options, folder):
    dist.init_process_group(
        init_method=f"file://{folder}/store", rank=rank, world_size=options.ranks
    )
    torch.manual_seed(0)
    workload = WORKLOADS[options.workload]()
    if workload.make_optimizer is None:
        sys.exit(f"{options.workload} does not train")
    torch.manual_seed(1 + rank)
    batches = [workload.make_batch() for _ in range(WARM_STEPS)]
    trainers = {"eager": Trainer(workload, "cpu"), "tvm": Trainer(workload, "tvm")}

    found = {}
    for name, trainer in trainers.items():
        losses = torch.stack([trainer.step(batch).cpu() for batch in batches])
        found[name] = {
            "results": losses,
            "updates": weights(trainer.model) - weights(workload.model),
        }
    errors = {
        what: float((found["tvm"][what] - expected).norm() / expected.norm())
        for what, expected in found["eager"].items()
    }
    if not all(errors[what] <= TOLERANCE[what] for what in errors):
        sys.exit(f"rank {rank} differs from eager: {errors}")
    if lazy_tvm.metrics().fallbacks:
        sys.exit(f"rank {rank} fell back:\n{lazy_tvm.metrics()}")

    lazy_tvm.reset_metrics()
    times = {name: [] for name in trainers}
    for _ in range(options.rounds):
        for name, trainer in trainers.items():
            times[name].append(trainer.burst(batches))
    counts, steps = lazy_tvm.metrics(), options.rounds * BURST_STEPS
    if counts.fallbacks or counts.compiles or counts.disk_hits:
        sys.exit(f"rank {rank} fell back, or met a new graph after the warm-up:\n{counts}")
    dist.destroy_process_group()
    if rank:
        return

    print(f"{options.workload}: {options.ranks} ranks, {torch.get_num_threads()} thread(s) each")
    for name, each in times.items():
        median = statistics.median(each)
        print(f"{name:<6}{median:8.1f} ms a step ({min(each):.1f} to {max(each):.1f})")
    speed_up = statistics.median(a / b for a, b in zip(times["eager"], times["tvm"], strict=True))
    print(f"speed-up {speed_up:.2f}x (median of {options.rounds} rounds)")
    print(f"relative error: {errors['results']:.1e} in losses, {errors['updates']:.1e} in updates")
    for kind in ("flushes", "collectives"):
        each = (f"{count / steps:g} {name}" for name, count in getattr(counts, kind).items())
        print(f"{kind} a step: {', '.join(each)}")
    if speed_up < options.need:
        sys.exit(f"needed {options.need}x")


def positive(text):
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be 1 or more")
    return int(text)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("workload", nargs="?", default="train_gpt2", choices=WORKLOADS)
    parser.add_argument("--ranks", type=positive, default=2)
    parser.add_argument("--threads", type=positive, help="for each rank")
    parser.add_argument("--rounds", type=positive, default=9)
    parser.add_argument("--need", type=float, default=0.0)
    options = parser.parse_args()
    threads = options.threads or max(1, len(os.sched_getaffinity(0)) // options.ranks)
    os.environ |= {"OMP_NUM_THREADS": str(threads), "GLOO_SOCKET_IFNAME": "lo"}
    with tempfile.TemporaryDirectory() as folder:
        try:
            torch.multiprocessing.spawn(run_rank, (options, folder), options.ranks)
        except torch.multiprocessing.ProcessExitedException:
            sys.exit(1)  # the rank has said why


if __name__ == "__main__":
    main()
