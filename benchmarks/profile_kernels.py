#!/usr/bin/env python3
"""Show where a workload's steady step goes, kernel by kernel.

profile_kernels.py train_gpt2 infer_resnet [--top 30] [--file workloads.py]
"""

import argparse
import collections
import math
import time
from pathlib import Path
from unittest import mock

import torch
from compare import WARM_STEPS, load, make_step

import lazy_tvm
from lazy_tvm import compiler
from lazy_tvm._extension import _C
from lazy_tvm.cache.store import Store
from lazy_tvm.passes.expression import walk


def describe(kernel, milliseconds):
    if kernel.kind == "attention":
        return str(kernel.attr[0])
    nodes = walk(s.expression for s in kernel.statements if s.expression)
    stores = sum(s.store is not None for s in kernel.statements)
    body = f"{len(nodes)} nodes, {len(kernel.pointers)} buffers, {stores} stored"
    if kernel.kind == "contract":
        product = kernel.attr
        rate = 2e-6 * math.prod(n for _, n in product.loops) / milliseconds
        loops = " ".join(f"{'bmnk'[part]}{n}" for part, n in product.loops)
        strides = [x.attr[1].strides(len(product.loops)) for x in (product.a, product.b)]
        return f"contract {loops}: {rate:.0f} GFLOP/s; {body}; strides {strides}"
    rate = 1e-6 * math.prod(n for _, n in kernel.loops) / milliseconds
    loops = " ".join(f"{'ofi'[part]}{n}" for part, n in kernel.loops)
    kinds = "+".join(sorted({s.kind for s in kernel.statements}))
    return f"{kinds} {loops}: {rate:.1f} G elements/s; {body}"


def warm_up(step, batch):
    """Returns each plan that it took, as the compiler drafted it and as the runtime holds it."""
    drafts, plans = [], []
    draft_plan, link = compiler.draft_plan, compiler._link

    def keep(made, function):
        return lambda *args: made.append(function(*args)) or made[-1]

    _C.clear_plans()
    with (
        mock.patch.object(Store, "plans", lambda *_: ()),  # a plan from disk has no descriptions
        mock.patch.object(compiler, "draft_plan", keep(drafts, draft_plan)),
        mock.patch.object(compiler, "_link", keep(plans, link)),
    ):
        for _ in range(WARM_STEPS):
            step(batch)
        lazy_tvm.synchronize()
    return list(zip(drafts, plans, strict=True))


def profile(name, workload, seconds, top):
    batch, step = workload.make_batch(), make_step(workload, "tvm")
    lazy_tvm.reset_metrics()
    start = time.perf_counter()
    plans = warm_up(step, batch)
    built = lazy_tvm.metrics().kernels_built
    print(f"{name}: warm-up {time.perf_counter() - start:.1f} s, {built} kernels built")

    _C.time_steps(True)
    steps, start = 0, time.perf_counter()
    while time.perf_counter() - start < seconds:
        step(batch)
        steps += 1
    lazy_tvm.synchronize()
    each = (time.perf_counter() - start) / steps * 1e3
    _C.time_steps(False)

    times, counts, kernels = collections.Counter(), collections.Counter(), {}
    for draft, plan in plans:
        kernels |= draft.kernels
        for entry, nanoseconds in zip(draft.plan["steps"], plan.step_nanoseconds(), strict=True):
            if entry["kind"] == "launch" and nanoseconds:
                key = draft.plan["kernels"][entry["kernel"]]
                times[key] += nanoseconds / steps / 1e6
                counts[key] += 1
    kinds = collections.Counter()
    for key, total in times.items():
        kinds[kernels[key].kind] += total
    shares = ", ".join(f"{kind} {total:.2f} ms" for kind, total in kinds.most_common())
    print(f"{each:.2f} ms a step; {counts.total()} launches of {len(counts)} kernels: {shares}")
    for key, total in times.most_common(top):
        print(f"{total:8.3f} ms {counts[key]:4}x  {describe(kernels[key], total / counts[key])}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="+")
    parser.add_argument("--file", type=Path, default=Path(__file__).with_name("workloads.py"))
    parser.add_argument("--top", type=int, default=30)
    parser.add_argument("--seconds", type=float, default=1.5)
    args = parser.parse_args()
    for name in args.names:
        torch.manual_seed(0)
        profile(name, load(args.file)[name](), args.seconds, args.top)


if __name__ == "__main__":
    main()
