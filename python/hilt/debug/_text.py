"""Names, sizes and tables as plain text."""

from __future__ import annotations

from collections.abc import Sequence


def printable(text: str) -> str:
    """Returns `text` with escapes for all that a terminal would obey rather than show."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def device(name: str) -> str:
    """Returns a device's name as people type it, such as `cpu:0`."""
    return name.rpartition("device:")[2].lower()


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def byte_count(count: float) -> str:
    for unit in ("B", "KiB", "MiB"):
        # Any more would round to four digits.
        if count < 999.5:
            return f"{count:.3g} {unit}"
        count /= 1024
    return f"{count:.3g} GiB"


def duration(seconds: float) -> str:
    scale, unit = (1e6, "µs") if seconds < 1e-3 else (1e3, "ms") if seconds < 1 else (1, "s")
    return f"{seconds * scale:.1f} {unit}"


def table(rows: Sequence[Sequence[str]], right: int = 0) -> str:
    """Returns `rows` in columns, of which the first `right` are aligned to the right."""
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    forms = [f"{'>' if column < right else '<'}{width}" for column, width in enumerate(widths)]
    padded = (map(format, row, forms) for row in cells)
    return "\n".join("  ".join(row).rstrip() for row in padded)
