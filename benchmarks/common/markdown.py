"""Markdown tables whose columns line up."""


def table_lines(rows: list[dict[str, str]]) -> list[str]:
    """Each row has a cell for every heading. A column that is empty in all rows is left out."""
    columns: list[list[str]] = []
    for heading in rows[0]:
        cells = [row[heading] for row in rows]
        if any(cells):
            width = max(3, *map(len, [heading, *cells]))
            pad, rule = (str.rjust, ":".rjust(width, "-")) if columns else (str.ljust, "-" * width)
            columns.append([pad(heading, width), rule, *(pad(c or "-", width) for c in cells)])
    return [f"| {' | '.join(line)} |" for line in zip(*columns)]
