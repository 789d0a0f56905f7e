"""Runs functions on every rank of a real group, on loopback.

The ranks last from test to test, since starting one takes seconds. They are forked from one process
that has imported the slow modules, and has not used the device.
"""

import datetime
import importlib
import multiprocessing
import os
import traceback
from pathlib import Path

import torch
import torch.distributed as dist

import lazy_tvm

TIMEOUT = datetime.timedelta(seconds=60)
_LONGEST_TEST_SECONDS = 240
_PRELOADED = [
    "lazy_tvm",
    "lazy_tvm.targets.cpu.codegen",
    "pytest",
    "torch._dynamo",
    "torch.distributed.checkpoint",
    "torch.distributed.fsdp",
    "torch.distributed.tensor.parallel",
]


def join(folder, name, rank, size, backend=None, timeout=TIMEOUT):
    address = f"file://{folder}/store-{name}"
    dist.init_process_group(backend, address, timeout, world_size=size, rank=rank)


def _serve(pipe, folder, rank, size):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    join(folder, "first", rank, size)
    while job := pipe.recv():
        module, name, arguments = job
        lazy_tvm.config.strict, lazy_tvm.config.compile = True, "auto"
        lazy_tvm.config.collective_idle_ms = 600_000  # so that no test counts on a clock
        lazy_tvm.reset_metrics()
        torch.manual_seed(0)
        try:
            result = getattr(importlib.import_module(module), name)(rank, size, *arguments)
        except Exception:
            pipe.send((False, f"rank {rank}: {traceback.format_exc()}"))
            os._exit(1)
        pipe.send((True, result))


class Ranks:
    def __init__(self, size, folder):
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(_PRELOADED)
        os.environ.setdefault("TVM_FFI_DISABLE_TORCH_C_DLPACK", "1")  # as lazy_tvm itself would
        self.folder, self.processes, self._pipes = Path(folder), [], []
        for rank in range(size):
            ours, theirs = context.Pipe()
            arguments = (theirs, folder, rank, size)
            self.processes.append(context.Process(target=_serve, args=arguments, daemon=True))
            self.processes[-1].start()
            theirs.close()
            self._pipes.append(ours)

    def send(self, function, *arguments):
        for pipe in self._pipes:
            pipe.send((function.__module__, function.__name__, arguments))

    def reply(self, rank):
        if not self._pipes[rank].poll(_LONGEST_TEST_SECONDS):
            return False, f"rank {rank} hangs"
        try:
            return self._pipes[rank].recv()
        except EOFError:
            return False, f"rank {rank} has ended"

    def run(self, function, *arguments):
        """Calls `function(rank, size, *arguments)` on each rank, and returns the results."""
        self.send(function, *arguments)
        replies = [self.reply(rank) for rank in range(len(self._pipes))]
        if errors := [text for passed, text in replies if not passed]:
            self.close()
            raise AssertionError("\n".join(errors))
        return [result for _, result in replies]

    def close(self):
        for process in self.processes:
            process.kill()
            process.join()
        self.processes = []
