"""The tables of `check` and `compare`."""

from collections.abc import Iterator

from ampdoctor.diagnosis.verdict import relation
from ampdoctor.record.machine import Difference, Rate
from ampdoctor.record.run import Record
from ampdoctor.report.blocks import Block, Table
from ampdoctor.rules.wording import ms, number, times


def machine_blocks(record: Record) -> Iterator[Block]:
    if record.rates:
        yield _rate_table(record.rates)
    if record.difference:
        yield from _difference_tables(record.difference)


def _rate_table(rates: list[Rate]) -> Table:
    dtypes = list(dict.fromkeys(rate.dtype for rate in rates))
    rows = []
    for operation in dict.fromkeys(rate.operation for rate in rates):
        by_dtype = {rate.dtype: rate for rate in rates if rate.operation == operation}
        base = by_dtype["fp32"]
        rows.append([operation, base.unit, *(_rate_cell(by_dtype.get(dtype), base) for dtype in dtypes)])
    return Table(
        "Achieved rates, and gain over strict fp32",
        ["operation", "unit", *dtypes],
        rows,
        set(range(2, 2 + len(dtypes))),
    )


def _rate_cell(rate: Rate | None, base: Rate) -> str:
    if rate is None or rate.rate is None:
        return "-" if rate is None else "failed"
    if rate is base or not base.rate:
        return number(rate.rate)
    gain = rate.rate / base.rate
    return f"{number(rate.rate)} ({times(gain) if gain >= 1 else f'{gain:.2f}x'})"


def _difference_tables(difference: Difference) -> Iterator[Block]:
    labels = list(difference.labels)
    if difference.variants:
        rows = [
            [each.name, ms(each.first_ms), ms(each.second_ms), relation(each.comparison)]
            for each in difference.variants
        ]
        yield Table("", ["variant", *labels, "second is"], rows, {1, 2, 3})
    if difference.environment:
        rows = [
            [each.name, each.first or "-", each.second or "-", each.explains or ""] for each in difference.environment
        ]
        yield Table("What differs in the environment", ["", *labels, ""], rows)
    if difference.ledger:
        rows = [[row, number(first), number(second)] for row, (first, second) in difference.ledger.items()]
        yield Table("Where a step goes, in ms", ["", *labels], rows, {1, 2})
