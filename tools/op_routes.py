#!/usr/bin/env python3
"""Write the page that gives each op's route, from the dispatcher and the table of rules.

op_routes.py FILE
"""

import re
import sys
from collections import defaultdict
from pathlib import Path

import torch

import lazy_tvm  # noqa: F401  (registers the device)
from lazy_tvm.ops.registry import RULES, decomposition_of, functional_form, has_kernel

TORCH = ".".join(torch.__version__.split(".")[:2])
# Tests of PyTorch itself, other libraries' back ends, and tensors that the device does not hold.
LEFT_OUT = re.compile(
    r"_test_|foobar|mkldnn|cudnn|miopen|nnpack|sparse|nested|jagged|(?<!fake_)quant|_int[48]pack"
    r"|q_(scale|zero|per)|qscheme|int_repr|_csr|_coo|spdiags|dep_token"
)
COMPOSITE_KEYS = ["CompositeImplicitAutograd", "CompositeExplicitAutograd"]

INTRODUCTION = f"""\
# The route of each op

This page lists the ATen ops of torch {TORCH} that have a CPU kernel or a rule, and all of Core ATen.
`make docs` generates it. An op's in-place and `out=` forms share its row.

| Route | What happens | Counted in `metrics()` |
|---|---|---|
| rule | A rule in `lazy_tvm/ops` turns it into kernels | `kernel_launches` |
| decomposed | It is recorded whole, and the compiler splits it into ops that have rules | `kernel_launches` |
| composite | PyTorch splits it at the call, and each part takes its own route. So does any op not listed here | as its parts |
| device | The extension handles it: storage, copies, reads, random draws, or calls of other ops | as its parts |
| view | It changes sizes and strides, and records nothing | nothing |
| fallback | The tape is flushed, and ATen runs the op on the host. `LAZY_TVM_STRICT=1` raises instead | `fallbacks` |

## Arguments that change the route

| Arguments | Result |
|---|---|
| Complex, float8, `uint16`, `uint32` or `uint64` tensors | fallback |
| A boolean mask as an index, except to assign one value (`x[mask] = 0`) | fallback |
| Linear or cubic interpolation of `uint8` | fallback |
| The gradient of `embedding_bag` with `scale_grad_by_freq=True` | fallback |
| `embedding` with `max_norm` and a `norm_type` that is infinite or not positive | fallback |
| `polygamma` of an order above 8 | fallback |
| Sparse, quantized or nested tensors, and `sparse=True` gradients | `NotImplementedError` |

## Checking the routes

| Command | Compares with the CPU |
|---|---|
| `make test ARGS=tests/ops` | Every Core ATen op, layers with their gradients, special values and bad calls |
| `make conformance ARGS=--backward` | The scenarios, then OpInfo's bad calls and its samples in float32 |
| `make conformance ARGS="--backward --dtype bfloat16 --seed 1"` | The same in another dtype, on other samples |
"""


def route(name, op):
    if has_kernel(name, "PrivateUse1"):
        if op.is_view:
            return "view"
        if "recorder.cpp" not in torch._C._dispatch_dump(name):
            return "device"
        functional = functional_form(op)
        assert functional in RULES or decomposition_of(functional)
        return "rule" if functional in RULES else "decomposed"
    if not has_kernel(name, "CPU") or any(has_kernel(name, key) for key in COMPOSITE_KEYS):
        return "view" if op.is_view else "composite"
    return "fallback"


def routes():
    """For each op's name: the overloads that take each route, and whether any is Core ATen."""
    found, core = defaultdict(lambda: defaultdict(list)), set()
    for name in sorted(torch._C._dispatch_get_all_op_names()):
        space, _, full = name.partition("::")
        if space != "aten" or LEFT_OUT.search(full):
            continue
        packet, _, overload = full.partition(".")
        op = getattr(getattr(torch.ops.aten, packet), overload or "default")
        row = packet if packet.endswith("__") else packet.removesuffix("_")
        if torch.Tag.core in op.tags:
            core.add(row)
        if torch.Tag.core in op.tags or has_kernel(name, "CPU") or has_kernel(name, "PrivateUse1"):
            found[row][route(name, op)].append(full)
    return found, core


def describe(by_route):
    """The commonest route, and then the overloads that take another."""
    usual, *others = sorted(by_route, key=lambda route: (-len(by_route[route]), route))
    exceptions = (f"{r}: " + ", ".join(f"`{name}`" for name in by_route[r]) for r in others)
    return "; ".join([usual, *exceptions])


def page():
    found, core = routes()
    lines = [INTRODUCTION, "## Ops", "", "| Op | Core ATen | Route |", "|---|---|---|"]
    for name in sorted(found, key=lambda name: (name.lstrip("_"), name)):
        lines.append(f"| `{name}` | {'yes' if name in core else ''} | {describe(found[name])} |")
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    Path(sys.argv[1]).write_text(page())
