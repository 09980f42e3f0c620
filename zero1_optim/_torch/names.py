"""Looks up private names so that the import works on a torch that lacks some.

What is missing is collected, and the first optimizer refuses with the list. A name that the import
needs goes through `private`, and one that is used later is listed with `require`. An `optional` one
has a fallback, and a test of its own.
"""

import operator
from typing import Any

import torch

missing: list[str] = []


def check_supported() -> None:
    if missing:
        raise RuntimeError(
            f"zero1_optim needs {', '.join(missing)}, which torch {torch.__version__} does not "
            "have; upgrade zero1_optim, or install a torch from 2.6 to 2.14"
        )


def optional(path: str, default: Any = None) -> Any:
    try:
        return operator.attrgetter(path)(torch)
    except AttributeError:
        return default


def private(path: str) -> Any:
    """A name under ``torch``, or else a function that refuses."""
    if (found := optional(path)) is None:
        missing.append(f"torch.{path}")
        return lambda *args, **kwargs: check_supported()
    return found


def require(paths: str) -> None:
    for path in paths.split():
        private(path)
