"""The README's examples run as they stand, and the docs' links lead somewhere."""

import re

from eager import ROOT

import lazy_tvm


def test_the_examples_run_and_print_what_is_shown(cold_cache, capsys):
    text = (ROOT / "README.md").read_text()
    names = {}
    for example in re.findall(r"```python\n(.*?)```", text, re.DOTALL):
        exec(example, names)
    printed = capsys.readouterr().out
    (shown,) = re.findall(r"```text\n(.*?)```", text, re.DOTALL)
    assert shown in printed
    assert not lazy_tvm.metrics().fallbacks


def test_links_lead_to_files():
    pages = [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]
    links = [
        page.parent / target
        for page in pages
        for target in re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    ]
    assert links
    assert [link for link in links if not link.exists()] == []
