"""Every private name of torch that the package uses, in a file for each topic.

torch may change these in any release, so they are kept where an upgrade can be checked, and tests
fail when one has changed. `names` turns a missing one into a clear error. Importing these files
patches nothing: a function that wraps one of torch's is called when its first user needs it.
"""

from . import (
    autograd,
    backends,
    compiler,
    ddp,
    dtensors,
    groups,
    guard,
    join,
    kernels,
    memory,
    modules,
    names,
    optim,
    subclasses,
)

__all__ = [
    "autograd",
    "backends",
    "compiler",
    "ddp",
    "dtensors",
    "groups",
    "guard",
    "join",
    "kernels",
    "memory",
    "modules",
    "names",
    "optim",
    "subclasses",
]
