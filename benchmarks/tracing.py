#!/usr/bin/env python3
"""Time how long recording a small op takes, beside how long eager takes to run it.

tracing.py [--most 1.3]      exit 1 if the geomean ratio is above this
"""

import argparse
import statistics
import sys
import time

import torch
import torch.nn.functional as F

import lazy_tvm

CALLS, ROUNDS = 1000, 41
OPS = {
    "a + b": lambda a, b: a + b,
    "a * 2": lambda a, b: a * 2,
    "a.add_(b)": lambda a, b: a.add_(b),
    "a.tanh()": lambda a, b: a.tanh(),
    "a @ b": lambda a, b: a @ b,
    "a.sum(0)": lambda a, b: a.sum(0),
    "softmax": lambda a, b: F.softmax(a, -1),
    "layer_norm": lambda a, b: F.layer_norm(a, (4,)),
    "cat": lambda a, b: torch.cat([a, b]),
    "a.t()": lambda a, b: a.t(),
}


def microseconds(op, device):
    """Of one call on 4x4 tensors. The flush, and the run that follows it, are not timed."""
    a, b = torch.ones(4, 4, device=device), torch.ones(4, 4, device=device)
    start = time.perf_counter()
    for _ in range(CALLS):
        op(a, b)
    spent = time.perf_counter() - start
    del a, b
    lazy_tvm.synchronize()
    return spent / CALLS * 1e6


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--most", type=float, default=1.3)
    args = parser.parse_args()
    print(f"{'op':<12}{'eager us':>10}{'tvm us':>10}{'ratio':>8}")
    ratios = []
    for name, op in OPS.items():
        pairs = [(microseconds(op, "cpu"), microseconds(op, "tvm")) for _ in range(ROUNDS)]
        ratios.append(statistics.median(ours / theirs for theirs, ours in pairs))
        eager, ours = map(statistics.median, zip(*pairs, strict=True))
        print(f"{name:<12}{eager:>10.2f}{ours:>10.2f}{ratios[-1]:>8.2f}")
    mean = statistics.geometric_mean(ratios)
    print(f"geomean: {mean:.2f}x eager; worst {max(ratios):.2f}x")
    return int(mean > args.most)


if __name__ == "__main__":
    sys.exit(main())
