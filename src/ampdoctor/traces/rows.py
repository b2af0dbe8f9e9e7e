"""Groups kernels, or host time, into one row for each operator, signature and place."""

from collections import defaultdict
from statistics import median

import numpy as np

from ampdoctor.record.profile import HEAVY, Operator, Place
from ampdoctor.traces.context import Context
from ampdoctor.traces.kernels import classify
from ampdoctor.traces.operators import kind_of
from ampdoctor.traces.roles import MATH_ATTENTION, call_of, role_of
from ampdoctor.traces.signature import FLOATING, decode
from ampdoctor.traces.timeline import Floats, Ints, SpanKind, WorkKind
from ampdoctor.traces.window import Window

_KERNELS_KEPT = 6
_KERNEL_NAME_LENGTH = 300
_MOST_ROWS = 4000
_STEPS_FOR_A_MEDIAN = 3


class OperatorRows:
    def __init__(self, context: Context, window: Window) -> None:
        self._context, self._window = context, window
        self._rows: dict[object, Operator] = {}
        self._owners: dict[int, set[int]] = defaultdict(set)  # by the id of a row
        self._first_row: dict[int, Operator] = {}
        self._places: dict[int, tuple[Place, str | None]] = {}

    def add_kernels(self, owners: Ints, names: Ints, kinds: Ints, calls: Ints, busy: Floats, gaps: Floats) -> None:
        all_names = self._context.timeline.names
        pairs, first, group = np.unique(owners * len(all_names) + names, return_index=True, return_inverse=True)
        columns = (np.bincount(group, values, len(pairs)).tolist() for values in (calls, busy, gaps))
        for index, launches, busy_us, gap_us in zip(first.tolist(), *columns, strict=True):
            owner, kernel = int(owners[index]), all_names[names[index]][:_KERNEL_NAME_LENGTH]
            kind = classify(all_names[names[index]]).kind if kinds[index] == WorkKind.KERNEL else "copy"
            row = self._row(owner, kind) if owner >= 0 else self._bare_row(kernel, kind)
            row.launches += launches
            row.ms += busy_us
            row.idle_ms += gap_us
            if owner >= 0 and kernel == row.name and self._context.known(owner):
                continue  # the framework names no kernels
            row.kernels[kernel] = row.kernels.get(kernel, 0.0) + busy_us

    def add_host_time(self, owners: Ints, durations: Floats) -> None:
        distinct, group = np.unique(owners, return_inverse=True)
        steps = np.searchsorted(self._window.step_starts, self._context.timeline.spans.start[distinct], side="right")
        by_step: dict[int, dict[int, float]] = defaultdict(lambda: defaultdict(float))
        for owner, step, us in zip(
            distinct.tolist(), steps.tolist(), np.bincount(group, durations).tolist(), strict=True
        ):
            row = self._row(owner, None)
            row.ms += us
            by_step[id(row)][step] += us
        # On a busy machine any call may be held up. The probe times the step apart, so its profiles can leave that out.
        if self._context.lines and (count := self._window.steps or 0) >= _STEPS_FOR_A_MEDIAN:
            for row in self._rows.values():
                if len(by_step[id(row)]) == count:
                    row.ms = median(by_step[id(row)].values()) * count

    def add_stalls(self, stall_us_by_owner: dict[int, float]) -> None:
        for owner, stall_us in stall_us_by_owner.items():
            self._first_row[owner].stall_ms += stall_us

    def finish(self) -> list[Operator]:
        window, timeline = self._window, self._context.timeline
        steps = window.steps or 1
        rows = sorted(self._rows.values(), key=lambda row: -row.ms)
        inner = self._inner_names({owner for row in rows if row.kind in HEAVY for owner in self._owners[id(row)]})
        for row in rows:
            owners = self._owners[id(row)]
            listed = timeline.span_calls.get(int(timeline.spans.name[min(owners)])) if owners else None
            row.calls = (listed or len(owners) or row.launches) / steps
            row.launches /= steps
            row.ms, row.idle_ms, row.stall_ms = map(window.per_step_ms, (row.ms, row.idle_ms, row.stall_ms))
            longest = sorted(row.kernels.items(), key=lambda item: -item[1])[:_KERNELS_KEPT]
            row.kernels = {name: window.per_step_ms(us) for name, us in longest}
            row.inner = sorted({name for owner in owners for name in inner.get(owner, ())} - {row.name})
            row.dtype, row.role = _dtype(row), role_of(row)
            row.call = call_of(row) if row.kind == "scatter" else None
        return rows if len(rows) <= _MOST_ROWS else _without_modules(rows)

    def _row(self, owner: int, kernel_kind: str | None) -> Operator:
        context = self._context
        if owner not in self._places:
            origin = context.origin(owner)
            self._places[owner] = context.place(owner), context.name(origin) if origin >= 0 else None
        place, origin_name = self._places[owner]
        kind = self._kind(owner, origin_name, kernel_kind)
        signature = int(context.timeline.spans.signature[owner])
        backward = known.backward if (known := context.known(owner)) else context.node[owner] >= 0
        key = (place, kind, signature, backward, origin_name)
        row = self._rows.get(key)
        if row is None:
            inputs = decode(context.timeline.signatures[signature])
            row = self._rows[key] = Operator(
                context.name(owner).removeprefix("autograd::engine::evaluate_function: "),
                kind,
                backward,
                shapes=inputs.shapes,
                dtypes=inputs.dtypes,
                strides=inputs.strides if kind not in ("other", "optimizer") else [],
                arguments=inputs.arguments if kind in (*HEAVY, "scatter") else [],
                module=place.module,
                file=place.file,
                line=place.line,
                origin=origin_name,
            )
        self._owners[id(row)].add(owner)
        if row.kind != "layout" or owner not in self._first_row:
            self._first_row[owner] = row
        return row

    def _bare_row(self, kernel: str, kind: str | None) -> Operator:
        """A kernel with no operator stands for itself."""
        return self._rows.setdefault(kernel, Operator(kernel, "other" if kind in (None, "copy") else str(kind)))

    def _kind(self, owner: int, origin: str | None, kernel_kind: str | None) -> str:
        context = self._context
        name = context.name(owner)
        if kernel_kind in ("layout", "communication"):
            return kernel_kind
        if known := context.known(owner):
            return known.kind or kind_of(name) or "other"
        # Some optimizers multiply matrices, in a precision of their own. Only the probe marks every model call.
        if context.lines and context.in_optimizer[owner] and context.module[owner] < 0 and context.node[owner] < 0:
            return "optimizer"
        if origin == MATH_ATTENTION:
            return "attention"
        if owner in context.casts:
            return "cast"
        if kind := kind_of(name):
            return "other" if owner in context.wrappers and kernel_kind is None else kind
        typed = bool(context.timeline.signatures[context.timeline.spans.signature[owner]].dtypes)
        if name.startswith("aten::") and (typed or kernel_kind != "cast") and kernel_kind not in HEAVY:
            return "other"
        return "other" if kernel_kind in (None, "copy") else str(kernel_kind)

    def _inner_names(self, owners: set[int]) -> dict[int, set[str]]:
        context = self._context
        spans, names = context.timeline.spans, context.timeline.names
        telling = np.array([kind_of(name) in HEAVY for name in names], dtype=bool)[spans.name]
        found: dict[int, set[str]] = defaultdict(set)
        for index in np.flatnonzero(telling & (spans.kind == SpanKind.OPERATOR)).tolist():
            if context.owner[index] in owners:
                found[context.owner[index]].add(context.name(index))
        return found


def _without_modules(rows: list[Operator]) -> list[Operator]:
    """Of thousands of like layers, the costliest stands for all."""
    merged: dict[object, Operator] = {}
    for row in rows:
        first = merged.setdefault(
            repr((row.name, row.kind, row.origin, row.shapes, row.dtypes, row.file, row.line)), row
        )
        if first is not row:
            first.is_merged = True
            for field in ("calls", "launches", "ms", "idle_ms", "stall_ms"):
                setattr(first, field, getattr(first, field) + getattr(row, field))
            first.kernels = {name: ms + row.kernels.get(name, 0.0) for name, ms in first.kernels.items()}
    return sorted(merged.values(), key=lambda row: -row.ms)


def _dtype(row: Operator) -> str | None:
    """The recorded dtype where there is one. In PyTorch only the kernel shows whether fp32 ran as TF32."""
    by_kernel = None
    if row.kernels:
        kernels = [classify(name) for name in row.kernels]
        by_kernel = next((kernel.dtype for kernel in kernels if kernel.dtype), None)
    recorded = next((dtype for dtype in row.dtypes if dtype in FLOATING or dtype == "tf32"), None)
    if row.kind == "attention" and MATH_ATTENTION in (row.name, row.origin):
        return None  # it computes in fp32 whatever it is given
    return "tf32" if recorded == "fp32" and by_kernel == "tf32" else recorded or by_kernel
