"""Parameter counts, as people type them."""

import math
import re
from decimal import Decimal

_COUNT = re.compile(
    r"(?P<number>(?:[1-9]\d{0,2}(?:,\d{3})+|\d+|(?=\.\d))"  # digits, perhaps in threes
    r"(?:\.\d+)?(?:e\+?\d{1,2})?)"
    r" ?(?P<unit>[a-z]*)"
)
_EXPONENTS = {
    unit: 3 * index
    for index, units in enumerate(["", "k thousand", "m million", "b bn g billion", "t trillion"])
    for unit in units.split(" ")
}


def parse_count(count: int | float | str) -> int:
    """Reads ``7.5B``, ``7.5e9``, ``125m`` or ``1,300,000``, and refuses what is unclear."""
    if isinstance(count, float) and 1e6 < count < math.inf:
        count = round(count)  # 8.03 * 1e9 is not quite whole
    match = _COUNT.fullmatch(str(count).strip().lower().replace("_", ""))
    if match and match["unit"] in _EXPONENTS:
        value = Decimal(match["number"].replace(",", "")).scaleb(_EXPONENTS[match["unit"]])
        # 1,300B and 125.000 mean different numbers in different countries.
        ambiguous = re.fullmatch(r"\d+,\d{3} ?[a-z]+|\d+\.\d{3}", match[0])
        if 1 <= value < 10**17 and value == int(value) and not ambiguous:
            return int(value)
    raise ValueError(
        f"{count!r} is not a clear number of parameters; write it like 7.5B, 7.5e9, 125m or "
        "1,300,000, with a point for decimals"
    )
