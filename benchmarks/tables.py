"""Figures and tables as docs/performance.md writes them."""


def name_size(nbytes):
    for unit, factor in ("MiB", 1 << 20), ("KiB", 1 << 10), ("B", 1):
        if nbytes >= factor:
            return f"{nbytes / factor:g} {unit}"
    return "0 B"


def name_time(microseconds):
    if microseconds is None:
        return ""
    return f"{microseconds:,.{(microseconds < 100) + (microseconds < 10)}f}"


def markdown(rows):
    return "".join(f"| {' | '.join(row)} |\n" for row in rows)
