"""Shows the optimizer's messages with the flags of ``run`` in the place of its keywords.

The optimizer advises keywords, as in ``grad_sync="external"``, which a user of ``run`` has nowhere
to put. Its errors can arise in any call that touches a gradient, so they are reworded where Python
displays them: in ``sys.excepthook`` and ``warnings.formatwarning``. Those from ``step`` are
reworded there already. A script that catches and prints any other shows the keywords.
"""

import os
import sys
import traceback
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ..flags import with_flags
from ..layout.notice import users_frame

_PACKAGE = f"{Path(__file__).parents[1]}{os.sep}"


def reword(error: BaseException) -> None:
    """Leaves alone an error that has not come through our code, here or in a spawned process."""
    if error.args and isinstance(text := error.args[0], str):
        # torch.multiprocessing.spawn raises an error whose text is its child's traceback.
        files = [frame.filename for frame in traceback.extract_tb(error.__traceback__)]
        if f'File "{_PACKAGE}' in text or (files and files[-1].startswith(_PACKAGE)):
            error.args = (with_flags(text), *error.args[1:])


def install(wanted: Callable[[], bool]) -> None:
    """``wanted`` is false once the script has built a ShardedOptimizer, and so has the keywords."""
    plain_hook, plain_format = sys.excepthook, warnings.formatwarning

    def excepthook(cls: type[BaseException], error: BaseException, trace: Any) -> Any:
        if wanted():
            reword(error)
        return plain_hook(cls, error, trace)

    def formatwarning(
        message: Any, category: type[Warning], filename: str, lineno: int, line: str | None = None
    ) -> str:
        inside = filename.startswith(_PACKAGE)
        if wanted() and (inside or category.__module__.startswith("zero1_optim.")):
            message = with_flags(str(message))
        if inside:
            _, frame = users_frame()
            filename, lineno, line = frame.f_code.co_filename, frame.f_lineno, None
        return plain_format(message, category, filename, lineno, line)

    sys.excepthook = excepthook
    warnings.formatwarning = formatwarning
