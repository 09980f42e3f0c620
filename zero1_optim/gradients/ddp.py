"""Pickles of DDP wrappers that 0.1 wrote name these hooks, so the names must stay."""


def _before_forward(*args: object) -> None:
    """The wrapper is found without it."""


_after_forward = _before_forward
