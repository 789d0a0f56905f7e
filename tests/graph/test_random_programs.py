"""A few random programs. `make fuzz` runs a thousand more."""

import pytest
from programs import compare, write_program

import lazy_tvm


@pytest.mark.parametrize("seed", range(12))
def test_a_random_program_matches_eager(seed):
    lines = write_program(seed)
    print(*lines, sep="\n")
    compare(lines)
    assert lazy_tvm.metrics().fallbacks == {}
