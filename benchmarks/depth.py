#!/usr/bin/env python3
"""Measure how the cost of compiling grows with a model's depth, from an empty cache each time.

depth.py [--layers 4 40]
"""

import argparse
import os
import resource
import subprocess
import sys
import tempfile
import time


def peak_megabytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def measure(layers):
    """Two training steps of a narrow GPT-2, so that compiling is nearly all of the cost."""
    import torch
    from compare import make_step
    from transformers import GPT2Config, GPT2LMHeadModel
    from workloads import Apply, Workload, adamw, next_token_loss

    import lazy_tvm
    import lazy_tvm.targets.cpu.codegen  # importing TVM costs the same at any depth

    config = GPT2Config(
        vocab_size=256, n_positions=32, n_embd=64, n_layer=layers, n_head=2,
        resid_pdrop=0.0, embd_pdrop=0.0, attn_pdrop=0.0, bos_token_id=0, eos_token_id=0,
    )  # fmt: skip
    model = Apply(GPT2LMHeadModel(config), next_token_loss)
    workload = Workload(model, lambda: (torch.randint(256, (2, 32)),), adamw)
    step, memory, start = make_step(workload, "tvm"), peak_megabytes(), time.perf_counter()
    for _ in range(2):
        step(workload.make_batch())
    lazy_tvm.synchronize()
    seconds, built = time.perf_counter() - start, lazy_tvm.metrics().kernels_built
    print(f"{layers:>6}{seconds:>9.1f}{peak_megabytes() - memory:>10.0f}{built:>15}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, nargs="+", default=[4, 40])
    print(f"{'layers':>6}{'seconds':>9}{'added MB':>10}{'kernels built':>15}", flush=True)
    for layers in parser.parse_args().layers:
        with tempfile.TemporaryDirectory() as cache:
            env = os.environ | {"LAZY_TVM_CACHE_DIR": cache, "TRANSFORMERS_VERBOSITY": "error"}
            subprocess.run([sys.executable, __file__, "--one", str(layers)], env=env, check=True)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--one"]:
        measure(int(sys.argv[2]))
    else:
        main()
