"""The names that pickles of released versions need, and that the package has no other use for.

0.1 put forward hooks on DDP wrappers and on models, and a pickle of either names those functions by
their module. The modules are gone, so this one answers for them. A model that is pickled again
names this module, which therefore keeps its name too.
"""

import sys


def _before_forward(*args: object) -> None:
    """Wrappers and models are found without a hook."""


_after_forward = _before_forward

for _module in ("gradients.ddp", "overlap"):
    sys.modules[f"{__package__}.{_module}"] = sys.modules[__name__]
