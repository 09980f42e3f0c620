"""Every optimizer of timm and pytorch-optimizer, beside DDP with the plain class.

python -m benchmarks.accuracy.optimizers
"""

import itertools
import re
import textwrap
from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import partial
from importlib.metadata import version

from benchmarks.common.local import wants_tiny
from tests import packages

_PACKAGES = {"timm": packages.timm_trials, "pytorch-optimizer": packages.pytorch_optimizer_trials}
_MOST_NAMES = 40


def rows(found: dict[str, tuple[str, str]]) -> dict[str, list[str]]:
    """The names for each outcome. A name is followed by a setting that would shard it."""
    names = defaultdict(list)
    for name, (outcome, why) in sorted(found.items(), key=lambda item: (item[1][0], item[0])):
        if outcome == packages.UNSHARDED:
            outcome += ": " + re.split(r"[,.;] ", why)[0]
        setting = re.search(r"pass (\w+=[\w.]+)", why)
        names[outcome].append(f"{name} (``{setting[1]}``)" if setting else name)
    return names


def print_row(*cells: str) -> None:
    for index, cell in enumerate(cells):
        first = "     - " if index else "   * - "
        print(textwrap.fill(cell, 100, initial_indent=first, subsequent_indent=" " * 7))


def _first(
    trials: Callable[[], Iterable[packages.Trial]], count: int | None
) -> Iterable[packages.Trial]:
    return itertools.islice(trials(), count)


def main() -> None:
    count = 2 if wants_tiny(__doc__) else None
    print(".. list-table::\n   :header-rows: 1\n")
    print_row("Package", "Outcome", "Count", "Names")
    for package, trials in _PACKAGES.items():
        found = packages.outcomes(partial(_first, trials, count), timeout=1800)
        for outcome, names in rows(found).items():
            listed = ", ".join(names) if len(names) <= _MOST_NAMES else "all others"
            print_row(f"{package} {version(package)}", outcome, str(len(names)), listed)


if __name__ == "__main__":
    main()
