"""Runs the examples, and the Python blocks of the manual."""

import re
import socket
from pathlib import Path

import pytest
from helpers import run_python

ROOT = Path(__file__).parents[2]
if not (ROOT / "examples").is_dir():
    pytest.skip("needs the checkout", allow_module_level=True)


def test_stereo_disparity(tmp_path):
    text = run_python(ROOT / "examples/stereo_disparity.py", tmp_path / "out.png")
    assert int(re.search(r"(\d+)% of pixels", text)[1]) >= 80
    assert (tmp_path / "out.png").read_bytes().startswith(b"\x89PNG")


def test_train_digits():
    text = run_python(ROOT / "examples/train_digits.py")
    assert "sample 700 has the label 10" in text
    assert len(re.findall(r"epoch \d skipped sample 700, at .*train_digits\.py:\d+", text)) == 5
    assert int(re.search(r"digits: (\d+)%", text)[1]) >= 80


def test_uneven_shards():
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    text = run_python(*launcher, f"--master-port={port}", ROOT / "examples/uneven_shards.py")
    assert sorted(re.findall(r"(\d+) rows, loss (\S+), on one device \2", text))[0][0] == "18"
    assert text.count("on one device") == 2


PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_manuals_examples(page):
    text = page.read_text()
    scope = {}
    for block in re.findall(r"```python\n(.*?)```", text, re.DOTALL):
        exec(block, scope)
    # C++ blocks are excerpts of files that Bazel compiles and tests.
    sources = [*ROOT.glob("examples/*.[ch]*"), *ROOT.glob("tests/consumer/workspace/*.c*")]
    compiled = "".join("".join(source.read_text() for source in sources).split())
    for block in re.findall(r"```cpp\n(.*?)```", text, re.DOTALL):
        assert "".join(block.split()) in compiled
    for target in re.findall(r"\]\((?!http)([^)#]+)", text):
        assert (page.parent / target).exists()
