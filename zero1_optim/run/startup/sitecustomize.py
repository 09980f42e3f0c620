"""Python imports this at start-up if PYTHONPATH leads here, and ``zero1_optim.pth`` has not run."""

import importlib.util
import sys
from importlib.machinery import PathFinder

if __name__ == "sitecustomize":
    importlib.import_module("_zero1_optim_startup").start()
    # The installation may have a sitecustomize of its own, which this one has hidden.
    if (hidden := PathFinder.find_spec(__name__)) and hidden.loader:
        sys.modules[__name__] = importlib.util.module_from_spec(hidden)
        hidden.loader.exec_module(sys.modules[__name__])
