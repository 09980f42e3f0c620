"""The manual's examples run, its index is complete, and the messages that it quotes exist."""

import ast
import functools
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


def test_the_pages_that_the_source_names_exist():
    for file in (*ROOT.glob("zero1_optim/**/*.py"), *ROOT.glob("benchmarks/**/*.py")):
        for name in re.findall(r"docs/\w+\.rst", file.read_text()):
            assert (ROOT / name).exists(), (file, name)


def test_the_differences_fit_on_one_screen():
    assert len((ROOT / "docs/differences.rst").read_text().splitlines()) <= 40


def strings(node):
    """All but docstrings. Python has joined adjacent literals, and an f-string's fields are NUL."""
    if isinstance(node, ast.JoinedStr):
        yield "".join(p.value if isinstance(p, ast.Constant) else "\0" for p in node.values)
    elif isinstance(node, ast.Constant) and isinstance(node.value, str):
        yield node.value
    elif not (isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)):
        for child in ast.iter_child_nodes(node):
            yield from strings(child)


@functools.cache
def strings_of_the_package():
    files = ROOT.glob("zero1_optim/**/*.py")
    return [text for file in files for text in strings(ast.parse(file.read_text()))]


def is_quoted_from(texts, quote):
    """``...`` stands for a part that varies."""
    pattern = ".+".join(map(re.escape, quote.split("...")))
    return any(re.search(pattern, text) for text in texts)


def quoted_messages():
    """The literals in the terms of the page's definition lists."""
    page = (ROOT / "docs/troubleshooting.rst").read_text()
    terms = re.findall(r"^(\S.*)\n +\S", page, flags=re.MULTILINE)
    assert terms and all(re.fullmatch(r"``[^`]+``(, ``[^`]+``)*", term) for term in terms)
    return [quote for term in terms for quote in re.findall(r"``(.+?)``", term)]


def test_each_message_in_troubleshooting_exists():
    assert [q for q in quoted_messages() if not is_quoted_from(strings_of_the_package(), q)] == []


@pytest.mark.parametrize(
    ("quote", "exists"),
    [
        ("rank ... has left the job", True),
        ("rank ... has quit the job", False),
        ("rank 1 has left", False),
        ("left the job ... try again", False),
        ("a docstring", False),
        ("a comment", False),
    ],
)
def test_a_quote_must_be_in_one_message(quote, exists):
    source = """
        "a docstring"
        raise Error(f"rank {rank} has " "left the job ", "; try again")  # a comment
    """
    assert is_quoted_from(list(strings(ast.parse(textwrap.dedent(source)))), quote) == exists
