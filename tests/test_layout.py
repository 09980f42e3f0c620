"""The packages import one way, and the speed-ups can be taken out."""

import ast
import importlib.util
import os
from pathlib import Path

import pytest

import zero1_optim
from tests.gradients.test_tied_embeddings import Language, spy
from tests.harness import cpu_only, ranks
from tests.reference import compare
from zero1_optim.comm import malloc
from zero1_optim.layout.options import enabled

ROOT = Path(zero1_optim.__file__).parent
# Each may import those before it. Whatever is not listed is built on all of them.
ORDER = """
_torch _registry _stand_in layout comm ddp gradients update state overlap engine optimizer
""".split()


def level(name):
    name = name.removesuffix(".py")
    return ORDER.index(name) if name in ORDER else len(ORDER)


def imports(node, package):
    """The names that a module imports when it runs."""
    if isinstance(node, ast.ImportFrom):
        module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
        yield from (f"{module}.{alias.name}" for alias in node.names)
    elif isinstance(node, ast.Import):
        yield from (alias.name for alias in node.names)
    elif not (isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"):
        for child in ast.iter_child_nodes(node):
            yield from imports(child, package)


def test_imports_run_one_way():
    crossings = 0
    for path in ROOT.rglob("*.py"):
        parts, text = path.relative_to(ROOT).parts, path.read_text()
        assert "pytest" not in text, path
        for name in imports(ast.parse(text), ".".join([ROOT.name, *parts[:-1]])):
            if name.startswith(f"{ROOT.name}."):
                assert level(name.split(".")[1]) <= level(parts[0]), (path, name)
                crossings += level(name.split(".")[1]) < level(parts[0])
    assert crossings > 100


@pytest.mark.parametrize("text", ["malloc", " Malloc\r", '"tied-embeddings, malloc"', "malloc;"])
def test_the_switch_as_people_type_it(text, monkeypatch):
    monkeypatch.setenv("ZERO1_OPTIM_DISABLE", text)
    assert not enabled("malloc") and enabled("thread_scheduling")


def test_a_misspelt_switch(monkeypatch):
    monkeypatch.setenv("ZERO1_OPTIM_DISABLE", "maloc")
    with pytest.raises(ValueError, match="names maloc; it takes any of tied_embeddings"):
        enabled("malloc")


@cpu_only
@ranks(2)
def test_training_without_the_speed_ups():
    os.environ["ZERO1_OPTIM_DISABLE"] = "tied_embeddings,thread_scheduling,malloc"
    taken, touched = spy(), []
    malloc.host_bytes = os.sched_setscheduler = lambda *args: touched.append(args)
    os.sched_getscheduler = lambda pid: os.SCHED_OTHER
    compare(make_model=Language)
    assert not taken and not touched
