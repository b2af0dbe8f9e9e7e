"""Works out, for each host span, the operator that owns it and the module and source line that it came from."""

import re
from bisect import bisect_right
from dataclasses import dataclass
from enum import IntEnum
from urllib.parse import unquote

import numpy as np
from numpy.typing import NDArray

from ampdoctor.record.profile import Place
from ampdoctor.traces.operators import kind_of
from ampdoctor.traces.signature import FLOATING, decode
from ampdoctor.traces.timeline import Ints, Known, SpanKind, Spans, Timeline

# Ranges and marks that the probe writes.
MODULE_PREFIX = "ampdoctor::module "
LINE_PREFIX = "ampdoctor::line "
INPUT_PREFIX = "ampdoctor::input "

_BACKWARD_PREFIX = "autograd::engine::evaluate_function: "
_OLD_BACKWARD = re.compile(r"[\w:]+Backward\d*|torch::autograd::AccumulateGrad")
_FRAME = re.compile(r"(.+\.py|<ipython[^>]*>)\((\d{1,9})\): ")
_LIBRARY = re.compile(
    r"(site|dist)-packages|lib/python\d|^(torch|torchvision|transformers|lightning|timm)/|^runpy|^contextlib|^threading"
)
_MATH_ATTENTION = "aten::_scaled_dot_product_attention_math"


class _Role(IntEnum):
    NONE = 0
    PLAIN_OPERATOR = 1
    OWNING_OPERATOR = 2  # owns all the work beneath it
    COPY = 3
    BACKWARD = 4
    MODULE = 5
    FRAME = 6
    OPTIMIZER = 7


@dataclass
class Context:
    """Parallel to the timeline's spans. -1 stands for none."""

    timeline: Timeline
    owner: list[int]
    node: list[int]  # the enclosing backward node
    module: list[int]
    frame: list[int]
    in_optimizer: list[bool]
    casts: set[int]
    wrappers: set[int]  # autocast's outer calls, which only cast and call the same operator again

    def __post_init__(self) -> None:
        spans, names = self.timeline.spans, self.timeline.names
        self._name: list[int] = spans.name.tolist()
        # Several forward operators can share a sequence number; the last of them made the backward node.
        numbered = [int(index) for index in (spans.sequence >= 0).nonzero()[0]]
        self._forward = {int(spans.sequence[index]): index for index in numbered if self.node[index] < 0}
        is_line = [number for number, name in enumerate(names) if name.startswith(LINE_PREFIX)]
        marked = np.isin(spans.name, is_line)
        marks = sorted(zip(spans.start[marked].tolist(), spans.name[marked].tolist(), strict=True))
        self.line_starts = [start for start, _ in marks]
        places = {name: _line_mark(names[name]) for name in is_line}
        self.lines = [places[name] for _, name in marks]

    def name(self, span: int) -> str:
        return self.timeline.names[self._name[span]]

    def origin(self, span: int) -> int:
        """For a span of the backward pass, the forward operator that it belongs to."""
        node = self.node[span]
        forward = self._forward.get(int(self.timeline.spans.sequence[node]), -1) if node >= 0 else -1
        return self.owner[forward] if forward >= 0 else -1

    def known(self, span: int) -> Known | None:
        return self.timeline.known.get(int(self.timeline.spans.signature[span])) if self.timeline.known else None

    def place(self, span: int) -> Place:
        if known := self.known(span):
            return known.place
        origin = self.origin(span)
        source = origin if origin >= 0 else span
        module = self.name(self.module[source]) if self.module[source] >= 0 else None
        if module is not None:
            module = unquote(module.removeprefix(MODULE_PREFIX).removeprefix("nn.Module: "))
        file, line = self._line(source)
        return Place(file, line, module, self.name(span))

    def _line(self, span: int) -> tuple[str | None, int | None]:
        spans = self.timeline.spans
        if self.lines:
            return self.lines[max(0, bisect_right(self.line_starts, float(spans.start[span])) - 1)]
        frames = [self.name(self.frame[span])] if self.frame[span] >= 0 else []
        for frame in frames or self.timeline.signatures[spans.signature[span]].stack.split(";"):
            if found := _user_frame(frame):
                return found[1], int(found[2])
        return None, None


def context_of(timeline: Timeline) -> Context:
    spans = timeline.spans
    roles = [_role(name) for name in timeline.names]
    is_math = [name == _MATH_ATTENTION for name in timeline.names]
    # One spare slot at the end is what a parent of -1 reads.
    owner, sealed = [-1] * (len(spans) + 1), [False] * (len(spans) + 1)
    casts, wrappers = set(), set()
    names, signatures = spans.name.tolist(), spans.signature.tolist()
    is_operator = (spans.kind == SpanKind.OPERATOR).tolist()
    plain, owning, copy, backward = _Role.PLAIN_OPERATOR, _Role.OWNING_OPERATOR, _Role.COPY, _Role.BACKWARD
    for index, parent in enumerate(spans.parent.tolist()):
        owner[index], sealed[index] = owner[parent], sealed[parent]
        role = roles[names[index]]
        if role is plain or role is owning:
            # The same name nested is autocast's second dispatch, which has the dtypes that really ran.
            can_own = is_operator[index] or role is owning
            if can_own and (not sealed[index] or names[owner[index]] == names[index]):
                if sealed[index]:
                    wrappers.add(owner[index])
                owner[index], sealed[index] = index, role is owning
        elif role is copy:
            in_math = sealed[index] and is_math[names[owner[index]]]
            is_cast = not in_math and _converts(decode(timeline.signatures[signatures[index]]).dtypes)
            if is_cast:
                casts.add(index)
            if is_cast or not sealed[index]:
                owner[index] = index
        elif role is backward:
            owner[index] = index
    of_span = np.array(roles, dtype=np.int64)[spans.name]
    is_node = of_span == backward
    node = _nearest(spans, is_node & (_nearest(spans, is_node)[spans.parent] < 0)).tolist()
    module, frame = (_nearest(spans, of_span == role).tolist() for role in (_Role.MODULE, _Role.FRAME))
    in_optimizer = (_nearest(spans, of_span == _Role.OPTIMIZER) >= 0).tolist()
    return Context(timeline, owner, node, module, frame, in_optimizer, casts, wrappers)


def _nearest(spans: Spans, is_marked: NDArray[np.bool_]) -> Ints:
    """For each span, the innermost marked one that it is or lies in. Each round doubles the distance searched."""
    found = np.append(np.where(is_marked, np.arange(len(spans)), spans.parent), -1)
    while ((further := found[found]) != found).any():
        found = further
    return found


def _role(name: str) -> _Role:
    if name == "aten::copy_":
        return _Role.COPY
    if name.startswith(_BACKWARD_PREFIX) or _OLD_BACKWARD.fullmatch(name):
        return _Role.BACKWARD
    if name.startswith((MODULE_PREFIX, "nn.Module: ")):
        return _Role.MODULE
    if name.startswith("Optimizer."):
        return _Role.OPTIMIZER
    if _user_frame(name):
        return _Role.FRAME
    if name.startswith(("ProfilerStep#", "enumerate(DataLoader)", "ampdoctor::")):
        return _Role.NONE
    return _Role.OWNING_OPERATOR if kind_of(name) else _Role.PLAIN_OPERATOR


def _user_frame(name: str) -> re.Match[str] | None:
    found = _FRAME.match(name)
    return found if found and not _LIBRARY.search(found[1]) else None


def _line_mark(name: str) -> tuple[str | None, int | None]:
    file, _, line = name.removeprefix(LINE_PREFIX).rpartition(":")
    return (unquote(file), int(line)) if re.fullmatch(r"\d{1,9}", line) else (None, None)


def _converts(dtypes: list[str]) -> bool:
    return len(dtypes) >= 2 and dtypes[0] != dtypes[1] and dtypes[0] in FLOATING and dtypes[1] in FLOATING
