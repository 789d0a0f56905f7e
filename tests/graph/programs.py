"""Random programs of views, writes, reductions and step marks, compared with eager.

    programs.py [--first SEED] [--count N]

A program is a list of lines of Python, run once for each variant. `pick` gives each variant its own
scalars and offsets, so that later runs meet the plans of the first. In the last variant `risky`
gives a bad index. Floats hold small whole numbers, so every comparison is exact.
"""

import argparse
import contextlib
import math
import random
import re
import sys

import torch
import torch.nn.functional as F

import lazy_tvm

VARIANTS = 4
LARGEST_FLOAT = 256  # bfloat16 holds every whole number up to here
MOST_ELEMENTS = 100_000
SIZES = [1, 2, 2, 3, 3, 4, 4, 5, 6, 6, 8, 12, 17, 35]
LARGE_SHAPES = [(48, 700), (2100, 16), (4, 66, 130), (33000,)]
DTYPES = ["float32"] * 8 + ["int64", "int32", "int32", "float64", "bfloat16"]


def places(x):
    """The bytes of its storage at which each element lies."""
    size = x.untyped_storage().nbytes() // x.itemsize
    elements = torch.arange(size).as_strided(x.shape, x.stride(), x.storage_offset())
    return elements[..., None] * x.itemsize + torch.arange(x.itemsize)


def writable(x):
    if places(x).unique().numel() != x.nbytes:
        raise ValueError("eager leaves a write to overlapping elements undefined")
    return x


def apart(source, target):
    """`source`, copied if writing `target` would change it, which eager leaves undefined."""
    shared = source.untyped_storage().data_ptr() == target.untyped_storage().data_ptr()
    return source.clone() if shared and torch.isin(places(source), places(target)).any() else source


def through(function, which, *operands):
    """The result of `function`, or its gradient by one of the operands."""
    if which is None:
        return function(*operands)
    result = function(*operands[:which], operands[which].requires_grad_(), *operands[which + 1 :])
    return torch.autograd.grad(result, operands[which], result.detach() % 3 - 1)[0]


class Run:
    def __init__(self, device, variant):
        self.reads, self.names = [], {}
        generator = torch.Generator().manual_seed(variant)

        def data(shape, dtype):
            return torch.randint(-4, 5, shape, generator=generator).to(dtype).to(device)

        def indices(shape, size):
            return torch.randint(size, shape, generator=generator).to(device)

        def distinct(count, size):
            return torch.randperm(size, generator=generator)[:count].to(device)

        self._words = {
            "torch": torch,
            "F": F,
            "device": device,
            "data": data,
            "indices": indices,
            "distinct": distinct,
            "risky": lambda size: torch.tensor([0, size * (variant == VARIANTS - 1)]).to(device),
            "pick": lambda *choices: choices[variant % len(choices)],
            "step": lazy_tvm.mark_step if device == "tvm" else lambda: None,
            "read": lambda x: self.reads.append(x.to("cpu", copy=True)),
            "writable": writable,
            "apart": apart,
            "through": through,
        }

    def execute(self, lines):
        for line in lines:
            exec(line, self._words, self.names)

    def execute_until_bad_index(self, lines):
        try:
            self.execute(lines)
            self._words["step"]()
            if self._words["device"] == "tvm":
                lazy_tvm.synchronize()
        except (IndexError, RuntimeError) as error:
            if "out of" not in str(error):
                raise
            return True
        return False


def compare(lines):
    for variant in range(VARIANTS):
        eager, lazy = Run("cpu", variant), Run("tvm", variant)
        failed = eager.execute_until_bad_index(lines)
        assert lazy.execute_until_bad_index(lines) == failed, "only one met the bad index"
        assert failed or eager.names.keys() == lazy.names.keys()
        kept = sorted(eager.names.keys() & lazy.names.keys())
        expected = {"reads": eager.reads} | {name: eager.names[name] for name in kept}
        found = {"reads": lazy.reads} | {name: lazy.names[name].cpu() for name in kept}
        torch.testing.assert_close(
            found, expected, rtol=0, atol=0, msg=lambda text, v=variant: f"variant {v}: {text}"
        )


def eager_runs(lines, runs=None):
    """A run of each variant with no bad index, or None unless they all keep every float exact.

    Given `runs`, the lines continue those.
    """
    runs = runs or [Run("cpu", variant) for variant in range(VARIANTS - 1)]
    try:
        for run in runs:
            for line in lines:
                run.execute([line])
                if not all(map(_is_exact, run.names.values())):
                    return None
    except (IndexError, NameError, RuntimeError, TypeError, ValueError):
        return None
    return runs


def _is_exact(x):
    if x.numel() > MOST_ELEMENTS or x.dim() > 5:
        return False
    return not (x.is_floating_point() and x.numel()) or x.abs().max() <= LARGEST_FLOAT


class Writer:
    """Proposes lines. It may propose nonsense: what eager rejects is left out."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.tensors, self.count = {}, 0
        self.large = self.random.random() < 0.1
        self.dtype = self.one(*DTYPES)
        # Each program has a taste of its own. With one size, everything fits and fuses.
        self.sizes = self.one(SIZES, [self.one(5, 6, 20)], self.random.sample(SIZES, 3))
        self.rank = self.one(None, None, 2, 2, 3)
        self.focus = self.one(0, 0.3, 0.6)  # on one tensor, which so goes through many versions
        usual = {self.view: 20, self.pointwise: 14, self.reduction: 9, self.movement: 9}
        usual |= {self.write: 30, self.exchange: 4, self.around_write: 6, self.layer: 4}
        usual |= {"del": 10, "read": 1, "step": 2, "source": 3}
        self.kinds = {kind: n * self.one(0.05, 0.05, 1, 1, 6) for kind, n in usual.items()}

    def one(self, *choices):
        return self.random.choice(choices)

    def each(self, draw):
        return f"pick({', '.join(repr(draw()) for _ in range(VARIANTS - 1))})"

    def scalar(self, x):
        floats = x.is_floating_point() and self.random.random() < 0.7
        choices = (0.0, -0.0, 1.0, -1.0, 2.0, 3.0) if floats else (0, 1, -1, 2, 3)
        return self.each(lambda: self.one(*choices))

    def offset(self, most):
        if self.random.random() < 0.5:
            return str(self.random.randint(0, most))
        return self.each(lambda: self.random.randint(0, most))

    def name(self, wanted=lambda x: True):
        names = [name for name, x in self.tensors.items() if wanted(x)]
        if self.random.random() < self.focus:
            return self.one(*names[:1])
        return self.one(*(names[-3:] if self.random.random() < 0.5 else names))

    def dim(self, x):
        return self.random.randrange(x.dim())

    def window(self, name, shape):
        """Any strided view of that shape into the storage of `name`."""
        x, strides, reach = self.tensors[name], [0] * len(shape), 1
        loose = self.random.random() < 0.3
        for dim in self.random.sample(range(len(shape)), len(shape)):
            strides[dim] = self.random.randint(0, 4) if loose else reach + self.one(0, 0, 0, 1)
            reach += strides[dim] * max(shape[dim] - 1, 0)
        room = x.untyped_storage().nbytes() // x.itemsize - reach
        return f"{name}.as_strided({list(shape)}, {strides}, {self.offset(room)})"

    def operand(self, shape, dtype=None):
        """An expression that broadcasts to `shape`."""
        shape, kind = tuple(shape), self.random.random()
        if kind < 0.45:
            name = self.name(lambda x: _fits(x, shape))
            text = f"{name}.expand({list(shape)})"
        elif kind < 0.65:
            name = self.name(lambda x: x.numel() == math.prod(shape))
            x = self.tensors[name]
            turned = self.one(name, self.permuted(name, x), f"{name}.flip({self.dim(x)})")
            text = f"{turned}.reshape({list(shape)})"
        elif kind < 0.9:
            text = self.window(self.name(lambda x: x.numel() >= math.prod(shape)), shape)
        else:
            text = f"data({list(shape)}, torch.{self.dtype})"
        return text if dtype is None else f"{text}.to({dtype})"

    def permuted(self, name, x):
        return f"{name}.permute({self.random.sample(range(x.dim()), x.dim())})"

    def regrouped(self, count):
        shape = []
        for _ in range(self.random.randint(0, 2)):
            shape.append(self.one(*(n for n in range(1, min(count, 200) + 1) if count % n == 0)))
            count //= shape[-1]
        return self.random.sample([*shape, count], len(shape) + 1)

    def source(self):
        shape = [self.one(*self.sizes) for _ in range(self.rank or self.one(1, 2, 2, 3, 3))]
        if self.large:
            shape = list(self.one(*LARGE_SHAPES))
        dtype = f"torch.{self.dtype if self.random.random() < 0.75 else self.one(*DTYPES)}"
        count, fill = math.prod(shape), self.each(lambda: self.one(0, 1, 2))
        return self.one(
            f"data({shape}, {dtype})",
            f"data({shape}, {dtype})",
            f"data([{count + 5}], {dtype}).narrow(0, {self.offset(5)}, {count}).view({shape})",
            f"torch.full({shape}, {fill}, dtype={dtype}, device=device)",
            f"(torch.arange({count}, device=device) % 7).view({shape}).to({dtype})",
        )

    def view(self, v, x):
        d, e = self.dim(x), self.dim(x)
        n = x.shape[d]
        length = self.random.randint(self.random.random() > 0.03, n)
        whole = (
            torch.int32
            if x.is_floating_point()
            else self.one(torch.uint8, torch.int16, torch.int32, torch.int64)
        )
        return self.one(
            lambda: f"{v}.narrow({d}, {self.offset(n - length)}, {length})",
            lambda: f"{v}.narrow({d}, {self.offset(n - length)}, {length})",
            lambda: f"{v}[{':, ' * d}{self.random.randrange(n)}::{self.one(2, 3)}]",
            lambda: f"{v}.select({d}, {self.offset(n - 1)})",
            lambda: self.permuted(v, x),
            lambda: f"{v}.reshape({self.regrouped(x.numel())})",
            lambda: f"{v}.unsqueeze({d}).expand({[*x.shape[:d], self.one(1, 2, 5), *x.shape[d:]]})",
            lambda: f"{v}.diagonal({self.one(-1, 0, 1)}, {d}, {e})",
            lambda: f"{v}.unfold({d}, {length}, {self.one(1, 2, 3)})",
            lambda: self.window(v, [self.one(*SIZES[:10]) for _ in range(self.one(1, 2, 3))]),
            lambda: v if x.is_floating_point() or x.dtype == torch.bool else f"{v}.view({whole})",
        )()

    def pointwise(self, v, x):
        return self.one(
            lambda: f"{v} {self.one('+', '-', '*')} {self.scalar(x)}",
            lambda: f"{v} {self.one('+', '-', '*', '+', '-')} {self.operand(x.shape)}",
            lambda: f"{self.operand(x.shape)} - {v}",
            lambda: f"torch.add({v}, {self.operand(x.shape)}, alpha={self.scalar(x)})",
            lambda: f"torch.maximum({v}, {self.operand(x.shape)})",
            lambda: f"torch.where({self.operand(x.shape)} > 0, {v}, {self.operand(x.shape)})",
            lambda: f"{v}.{self.one('abs', 'neg', 'relu', 'clone', 'contiguous')}()",
            lambda: f"({v} * {v} + {v}) % 5",
            lambda: f"{v} > {self.scalar(x)}",
            lambda: f"{v}.to(torch.{self.one(*DTYPES)})",
        )()

    def reduction(self, v, x):
        dims = self.random.sample(range(x.dim()), self.random.randint(1, x.dim()))
        fold = self.one("sum", "sum", "amax", "amin")
        return self.one(
            f"{v}.{fold}({dims}, keepdim={self.one(True, False)})",
            f"{v}.{fold}({dims}, keepdim=True).clamp(-9, 9)",
            f"{v} - {v}.amax({dims}, keepdim=True)",
            f"{v}.cumsum({self.dim(x)})",
            f"{v}.argmax({self.dim(x)})",
        )

    def movement(self, v, x):
        def several(count):
            return ", ".join(self.operand(x.shape) for _ in range(count))

        d = self.dim(x)
        n, other = x.shape[d], list(x.shape)
        other[d] = self.one(*self.sizes)
        return self.one(
            lambda: f"{v}.flip({d})",
            lambda: f"{v}.roll({self.one(1, -2, 5)}, {d})",
            lambda: f"{v}.{self.one('tril', 'triu')}({self.one(-1, 0, 2)})",
            lambda: f"F.pad({v}, {[self.one(-1, 0, 1, 3) for _ in range(self.one(2, 4))]})",
            lambda: f"torch.cat([{v}, {self.operand(other)}], {d})",
            lambda: f"torch.stack([{several(self.one(2, 6))}], {d})",
            lambda: f"{v}.index_select({d}, indices([{other[d]}], {n}))",
            lambda: f"{v}.index_select({d}, risky({n}))",
            lambda: f"{v}.gather({d}, indices({other}, {n}))",
            lambda: f"{v}.sort({d}).values",
            lambda: f"{v} @ {self.operand([x.shape[-1], self.one(*self.sizes)], x.dtype)}",
            lambda: f"{self.operand([self.one(*self.sizes), x.shape[-2]], x.dtype)} @ {v}",
        )()

    def write(self, v, x):
        def read(shape=x.shape):
            return f"apart({self.operand(shape, x.dtype)}, {v})"

        def scattered():
            d = self.dim(x)
            n, part = x.shape[d], list(x.shape)
            part[d] = count = self.random.randint(1, n)
            return self.one(
                f"index_add_({d}, indices([{count}], {n}), {read(part)})",
                f"index_copy_({d}, distinct({count}, {n}), {read(part)})",
                f"scatter_add_({d}, indices({part}, {n}), {read(part)})",
            )

        target = f"writable({v})"
        return self.one(
            lambda: f"{v}.fill_({self.scalar(x)})",
            lambda: f"{target}.{self.one('add_', 'mul_', 'sub_')}({self.scalar(x)})",
            lambda: f"{target}.{self.one('add_', 'mul_', 'sub_')}({read()})",
            lambda: f"{target}.copy_({read()})",
            lambda: f"{target}.copy_({read()})",
            lambda: f"{target}.copy_({v}.flip({self.dim(x)}))",
            lambda: f"{target}.sub_({v}.amax({self.dim(x)}, keepdim=True))",
            lambda: f"{target}.{self.one('neg_()', 'clamp_(-3, 3)', f'mul_({v})')}",
            lambda: f"{target}.masked_fill_({read()} > 0, {self.scalar(x)})",
            lambda: f"torch.sub({read()}, {read()}, out={target})",
            lambda: f"{target}.{scattered()}",
            lambda: self.write_part(v, x),
            lambda: self.write_part(v, x),
        )()

    def write_part(self, v, x):
        d = self.dim(x)
        length = self.random.randint(1, x.shape[d])
        to, source = (
            f"{v}.narrow({d}, {self.offset(x.shape[d] - length)}, {length})" for _ in "ab"
        )
        other = self.operand([*x.shape[:d], length, *x.shape[d + 1 :]], x.dtype)
        value = self.one(f"{source}.clone()", f"{source} - {other}", f"{other}.clone()")
        return f"writable({to}).{self.one('copy_', 'add_')}({value})"

    def exchange(self, v, x):
        """Two updates in place, each of which needs what the other overwrites."""
        w = self.name(lambda other: other.shape == x.shape)
        first, second = (f"{self.operand(x.shape)} - {name}" for name in (w, v))
        return f"for x, y in (({v}, {first}), ({w}, {second})): writable(x).copy_(y)\ndel x, y"

    def around_write(self, v, x):
        """A result that needs a tensor both as it was before a write and as it is after."""
        before = self.one(
            f"{v}.flip({self.dim(x)})", f"{v}.mT + 1", f"{self.operand(x.shape)} - {v}"
        )
        write = self.one(self.write_part, self.write)(v, x)
        return f"x = {before}; {write}; t{self.count} = x - {v}; del x"

    def layer(self, v, x):
        """A layer's result or one of its gradients, between whatever it can fuse with."""
        groups, outputs, size = self.one(1, 1, 2), self.one(1, 2, 3, 9), self.one(1, 2, 3)
        image = [self.one(1, 2), groups * self.one(1, 3, 4), self.one(3, 6), self.one(4, 9)]
        weight = [groups * outputs, image[1] // groups, size, size]
        stride, padding = self.one(1, 2), self.one(0, 1)
        function, *shapes = self.one(
            (f"F.conv2d(a, b, None, {stride}, {padding}, 1, {groups})", image, weight),
            (f"F.max_pool2d(a, 3, {stride}, {padding})", image),
            ("F.linear(a, b).relu()", x.shape, [self.one(*self.sizes), x.shape[-1]]),
            ("F.linear(a, b, b[:, 0])", x.shape, [self.one(*self.sizes), x.shape[-1]]),
            ("a @ b.mT", x.shape, x.shape),
        )
        operands = ", ".join(f"{self.operand(shape, torch.float32)} % 3 - 1" for shape in shapes)
        which = self.one(None, *range(len(shapes)))
        return f"through(lambda a, b=None: {function}, {which}, {operands})"

    def line(self):
        (kind,) = self.random.choices(list(self.kinds), list(self.kinds.values()))
        self.count += 1
        if kind == "source" or len(self.tensors) < 2:
            return f"t{self.count} = {self.source()}"
        v = self.name()
        if isinstance(kind, str):
            return {"del": f"del {v}", "read": f"read({v})", "step": "step()"}[kind]
        text = kind(v, self.tensors[v])
        return (
            text
            if kind in (self.write, self.exchange, self.around_write)
            else f"t{self.count} = {text}"
        )


def _fits(x, shape):
    return x.dim() <= len(shape) and all(
        n in (1, m) for n, m in zip(x.shape[::-1], shape[::-1], strict=False)
    )


def write_program(seed):
    writer, lines, runs = Writer(seed), [], eager_runs([])
    length = writer.random.randint(10, 36)
    while len(lines) < length:
        try:
            line = writer.line()
        except (IndexError, ValueError):  # no tensor suits the kind of line that was drawn
            continue
        if eager_runs([line], runs):
            lines.append(line)
        else:  # it may have written something
            runs = [Run("cpu", variant) for variant in range(VARIANTS - 1)]
            for run in runs:
                run.execute(lines)
        writer.tensors = runs[0].names
    # Most results are dropped, as in real programs: that is what lets kernels fuse.
    share = writer.one(0.3, 0.6, 0.9)
    dropped = [name for name in list(writer.tensors)[2:-1] if writer.random.random() < share]
    return lines + [f"del {name}" for name in dropped]


def fault_of(lines):
    try:
        compare(lines)
    except Exception as error:
        with contextlib.suppress(Exception):  # what is left must not fail the next program
            lazy_tvm.synchronize()
        return error
    return None


def shrink(lines, kind):
    """Leave out lines for as long as the fault stays."""
    for line in lines[::-1]:
        if line.startswith("del ") or line not in lines:
            continue
        gone = [f"del {name}" for name in re.findall(r"(t\d+) = ", line)]
        shorter = [each for each in lines if each is not line and each not in gone]
        if eager_runs(shorter) and type(fault_of(shorter)) is kind:
            lines = shorter
    return lines


def main():
    parser = argparse.ArgumentParser(description="Compare random programs with eager.")
    parser.add_argument("--first", type=int, default=1000, help="the first seed")
    parser.add_argument("--count", type=int, default=1000)
    arguments = parser.parse_args()
    lazy_tvm.config.compile = "always"
    failed = 0
    for seed in range(arguments.first, arguments.first + arguments.count):
        lines = write_program(seed)
        if error := fault_of(lines):
            failed += 1
            lines = shrink(lines, type(error))
            print(f"seed {seed}: {fault_of(lines)!r}", *lines, sep="\n    ", flush=True)
        elif seed % 25 == 0:
            print(f"seed {seed}: {failed} failed so far", flush=True)
    print(f"{lazy_tvm.metrics()}\n{arguments.count - failed} passed, {failed} failed")
    return int(failed > 0)


if __name__ == "__main__":
    sys.exit(main())
