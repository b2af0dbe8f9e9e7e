"""How a benchmark reports: one row of named values at a time."""

import json
import math
import os
import threading
from statistics import fmean, median, stdev

# Names a file to which the rows are also added, as JSON lines. figures.py sets it.
ROWS_VARIABLE = "AMPDOCTOR_BENCHMARK_ROWS"
_lock, _printed = threading.Lock(), []


def report(row):
    """Its first value says what was measured. A unit belongs in the column's name."""
    row = {name: None if isinstance(value, float) and math.isnan(value) else value for name, value in row.items()}
    with _lock:
        lines = table([row])
        print(*(lines[2:] if _printed[-1:] == [list(row)] else ["", *lines]), sep="\n", flush=True)
        _printed.append(list(row))
        if path := os.environ.get(ROWS_VARIABLE):
            with open(path, "a") as file:
                print(json.dumps(row), file=file)


def overhead_of(pairs):
    """Each pair holds a step's seconds without something, and with it."""
    added = [100 * (slowed / plain - 1) for plain, slowed in pairs]
    return {
        "Step, ms": 1000 * median(plain for plain, _ in pairs),
        "Added at the median, %": median(added),
        "At the mean, %": fmean(added),
        "±": 2 * stdev(added) / len(added) ** 0.5,
    }


def table(rows):
    columns = list(dict.fromkeys(name for row in rows for name in row))
    is_number = [any(type(row.get(name)) in (int, float) for row in rows) for name in columns]
    cells = [columns, ["---:" if each else "---" for each in is_number]]
    cells += [[_cell(row.get(name)) for name in columns] for row in rows]
    return [f"| {' | '.join(line)} |" for line in cells]


def _cell(value):
    if isinstance(value, bool):
        return "yes" if value else "**no**"
    if isinstance(value, int | float):
        return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"
    return (value or "").replace("|", r"\|")
