"""The examples in the README and the manual run, and the index is complete."""

import os
import re
import textwrap
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from tests.harness import run
from tests.reference import batch, mlp

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.rst", *sorted(ROOT.glob("docs/*.rst"))]


def examples(page):
    return code_blocks(page.read_text())


def code_blocks(text):
    blocks = re.findall(r"code-block:: python\n\n((?:    .*\n|\n)+)", text)
    assert len(blocks) == text.count("code-block:: python")
    return list(map(textwrap.dedent, blocks))


# These pages need other process groups and models, so they run with their own tests.
ELSEWHERE = ("frameworks", "migration", "parallelism")


@pytest.mark.parametrize(
    "page", [p for p in PAGES if examples(p) and p.stem not in ELSEWHERE], ids=lambda p: p.stem
)
def test_examples_run(page, tmp_path):
    def body():
        os.chdir(tmp_path)
        loader = [batch(step) for step in range(4)]
        names = {"torch": torch, "loader": loader, "device": torch.device("cpu")}
        for example in examples(page):
            if "optimizer = " in example or "optimizers = " in example:
                names["model"] = mlp()
            exec(example, names)
            if dist.is_initialized():
                dist.barrier()

    run(2, body)


def test_the_readme_lists_every_page_and_links_lead_somewhere():
    for page in PAGES:
        for target in re.findall(r"<([\w/]+\.rst)>`_|image:: (\S+)", page.read_text()):
            assert (page.parent / "".join(target)).exists(), (page, target)
    assert all(f"<docs/{page.name}>" in PAGES[0].read_text() for page in PAGES[1:])
