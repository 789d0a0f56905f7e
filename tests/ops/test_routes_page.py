import pytest
from eager import ROOT

from tools import op_routes


def test_the_page_is_current():
    written = (ROOT / "docs/ops.md").read_text()
    if f"torch {op_routes.TORCH} " not in written:
        pytest.skip("the page lists the ops of another release of torch")
    assert written == op_routes.page(), "run `make docs`"
