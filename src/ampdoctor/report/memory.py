"""The part of a report on memory."""

from ampdoctor.probe.memory_rows import ROWS
from ampdoctor.record.memory import MemoryUse
from ampdoctor.report.blocks import Table

_SMALLEST_SHOWN_MB = 1.0


def memory_table(ledgers: list[tuple[str, MemoryUse]], batches_vary: bool) -> Table | None:
    largest = max((ledger.peak_mb for _, ledger in ledgers), default=0.0)
    if largest < _SMALLEST_SHOWN_MB:
        return None

    def cell(mb: float) -> str:
        text = f"{mb:,.{int(largest < 100)}f}"
        return text if text.strip("0.") else "-"

    rows = [[row, *(cell(ledger.mb(row)) for _, ledger in ledgers)] for row in ROWS]
    rows = [row for row in rows if set(row[1:]) != {"-"}] + [["peak", *(cell(each.peak_mb) for _, each in ledgers)]]
    header = ["", *(label for label, _ in ledgers)]
    title = f"What holds the memory at the peak{' of a sample batch' if batches_vary else ''}, in MB"
    return Table(title, header, rows, set(range(1, len(header))), "memory")
