"""The package's structure: imports run one way and do nothing, and the speed-ups can go."""

import ast
import graphlib
import importlib.util
import os
import re
import subprocess
import sys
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
_torch _sections _stand_in _old_pickles layout comm ddp gradients update state engine optimizer
""".split()


SOURCES = {
    ".".join(path.relative_to(ROOT.parent).with_suffix("").parts): path.read_text()
    for path in ROOT.rglob("*.py")
}


def level(module):
    name = module.split(".")[1]
    return ORDER.index(name) if name in ORDER else len(ORDER)


def imports(module):
    """The modules of ours that one imports anywhere: inside functions, and for types, too."""
    for node in ast.walk(ast.parse(SOURCES[module])):
        if isinstance(node, ast.ImportFrom):
            relative = "." * node.level + (node.module or "")
            base = importlib.util.resolve_name(relative, module.rpartition(".")[0])
            for name in (f"{base}.{alias.name}" for alias in node.names):
                candidates = name, f"{name}.__init__", base, f"{base}.__init__"
                yield from [each for each in candidates if each in SOURCES][:1]


def modules_with(pattern):
    return {name.split(".", 1)[1] for name, text in SOURCES.items() if re.search(pattern, text)}


def test_imports_run_one_way():
    graph = {module: set(imports(module)) for module in SOURCES}
    graphlib.TopologicalSorter(graph).prepare()  # which raises for a cycle, and names it
    edges = [(module, other) for module, others in graph.items() for other in others]
    assert len(edges) > 300 and not modules_with("pytest")
    assert [edge for edge in edges if level(edge[0]) < level(edge[1])] == []


def test_one_package_reaches_into_ddp():
    assert {name.split(".")[0] for name in modules_with(r"_torch\.(ddp|join)\.")} == {"ddp"}


def test_only_the_place_of_a_message_comes_from_the_stack():
    frames = r"_getframe|currentframe|_current_frames|walk_stack|extract_stack|inspect\.stack"
    assert modules_with(frames) == {"layout.notice"}


IMPORTING = """
import gc, sys, threading
import torch, torch.distributed.algorithms.join, torch.distributed.device_mesh

def snapshot():
    modules = [m for name, m in sys.modules.items() if name.partition(".")[0] == "torch"]
    classes = [v for m in modules for v in vars(m).values() if type(v) is type or v is torch.Tensor]
    return {(id(each), k): v for each in (*modules, *classes) for k, v in list(vars(each).items())}

def refuse(*args):
    raise AssertionError("the heap was scanned")

gc.get_objects = gc.get_referrers = gc.collect = refuse
hooks = torch.nn.modules.module
before = snapshot()
import zero1_optim
after = snapshot()
assert len(before) > 10_000
print([key[1] for key, value in before.items() if callable(value) and after.get(key) is not value])
print([k for k, v in vars(hooks).items() if k[:7] == "_global" and v], threading.active_count())
"""


def test_the_import_patches_nothing_and_scans_no_heap():
    done = subprocess.run([sys.executable, "-c", IMPORTING], capture_output=True, text=True)
    assert done.stdout.splitlines() == ["[]", "[] 1"], done.stderr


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
