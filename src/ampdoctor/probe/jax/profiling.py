"""Turns XLA's profile into a recording, in which each kernel has the equation that it came from.

Every equation of a profiled function gets a numbered scope. The compiled program's text keeps those scopes beside the
names of its instructions, and the profile gives the names.
"""

from __future__ import annotations

import glob
import re
import tempfile
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NamedTuple

import jax

from ..core.clocks import now
from ..core.patching import Function
from ..queued.recording import Operator, Recording
from . import devices, equations
from .jitting import Call, is_array, is_transformed

_ANCHOR = "ampdoctor::clock"
_LABEL = re.compile(r'op_name="[^"]*ampdoctor(\d+)')
_INSTRUCTION = re.compile(r"\s+(?:ROOT )?%?([\w.\-]+) = .*?\s([a-z][\w\-]*)\(")
_COMPUTATION = re.compile(r"(?:ENTRY )?%?([\w.\-]+) \(.*\{$")
_LIBRARY_PRODUCT = re.compile(r'custom_call_target="__(cublas|cudnn\$conv)')
_CALLED = re.compile(r"calls=%?([\w.\-]+)")
_CONTAINERS = ("while", "call", "conditional")  # the instructions inside them are listed too
_MOVES_ONLY = {"parameter", "convert", "bitcast", "copy", "tuple"}
_HEAVY = ("attention", "convolution", "matmul")


class _Queued(NamedTuple):
    at: float
    instructions: dict[str, Operator | None]


class Profiler:
    def __init__(self) -> None:
        self._operators: list[Operator] = []
        self._compiled: dict[Hashable, Any] = {}
        self._calls: list[tuple[float, Any]] = []

    def label(self, equation: Any, scope: str, dtype: str | None) -> str:
        if dtype == "fp32" and equations.allows_tf32(equation) and devices.has_tf32(jax.devices()[0]):
            dtype = "tf32"
        self._operators.append(equations.operator_of(equation, scope, dtype))
        return f"ampdoctor{len(self._operators) - 1}"

    def before_call(self, call: Call, jitted: Function) -> None:
        """JAX then reuses this compilation for the call itself."""
        if is_transformed():
            return
        key = (jitted, *(leaf.shape for leaf in call.leaves if is_array(leaf)))
        if key not in self._compiled:
            self._compiled[key] = call.run(jitted.lower).compile()  # type: ignore[attr-defined]
        self._calls.append((now(), self._compiled[key]))

    @contextmanager
    def running(self, recording: Recording, folder: str) -> Iterator[None]:
        options = jax.profiler.ProfileOptions()
        options.python_tracer_level = 0
        self._calls = []
        with tempfile.TemporaryDirectory(dir=folder) as place:
            with jax.profiler.trace(place, profiler_options=options):
                with jax.profiler.TraceAnnotation(_ANCHOR):
                    anchored_at = now()
                yield
            for path in glob.glob(f"{glob.escape(place)}/**/*.xplane.pb", recursive=True):
                self._add_work(jax.profiler.ProfileData.from_file(path), anchored_at, recording)
        self._compiled, self._calls = {}, []

    def _add_work(self, data: Any, anchored_at: float, recording: Recording) -> None:
        lines = [(plane.name, line) for plane in data.planes for line in plane.lines]
        anchor = next(event.start_ns for _, line in lines for event in line.events if event.name == _ANCHOR)
        # A GPU's other lines repeat the same time by operator and by scope.
        streams = [line for plane, line in lines if plane.startswith("/device:") and line.name.startswith("Stream")]
        programs = {id(each): each for _, each in self._calls}
        texts = {key: self._read(compiled.as_text()) for key, compiled in programs.items()}
        calls: dict[str, list[_Queued]] = defaultdict(list)
        for time, compiled in self._calls:
            calls[texts[id(compiled)][0]].append(_Queued(time, texts[id(compiled)][1]))
        runs: dict[tuple[str, str, str], list[tuple[float, float]]] = defaultdict(list)
        for event in (event for line in streams or [line for _, line in lines] for event in line.events):
            about = dict(event.stats)
            if streams or "hlo_op" in about:
                key = str(about.get("hlo_module")), str(about.get("hlo_op", event.name)), event.name
                runs[key].append((anchored_at + (event.start_ns - anchor) / 1e9, event.duration_ns / 1e9))
        for (module, name, kernel), times in runs.items():
            _add_runs(recording, name, kernel, sorted(times), calls[module])

    def _labelled(self, number: int, code: str) -> Operator:
        """A product that has swallowed the transposition after it bears that one's label."""
        before = self._operators[max(0, number - 2) : number + 1] if code in ("dot", "convolution") else []
        return next((each for each in reversed(before) if each.kind in _HEAVY), self._operators[number])

    def _read(self, text: str) -> tuple[str, dict[str, Operator | None]]:
        """The program's name, and the operator that each of its instructions stands for."""
        bodies: dict[str, list[tuple[str, list[Operator]]]] = defaultdict(list)
        found: dict[str, Operator | None] = {}
        computation = ""
        for line in text.splitlines():
            if heading := _COMPUTATION.match(line):
                computation = heading[1]
            elif instruction := _INSTRUCTION.match(line):
                name, code = instruction[1], "dot" if _LIBRARY_PRODUCT.search(line) else instruction[2]
                own = [self._labelled(int(number), code) for number in _LABEL.findall(line)]
                parts = [part for called in _CALLED.findall(line) for part in bodies[called]] or [(code, own)]
                bodies[computation] += parts
                found[name] = None if code in _CONTAINERS else _operator_for(name, own, parts)
        return re.split(r"[ ,]", text, maxsplit=2)[1], found


def _add_runs(
    recording: Recording, name: str, kernel: str, runs: list[tuple[float, float]], calls: list[_Queued]
) -> None:
    """The host may be several calls ahead, so the runs of one kernel are shared out among the calls in order."""
    times = [call.at for call in calls]
    is_one_program = all(call.instructions is calls[0].instructions for call in calls)
    for number, (start, seconds) in enumerate(runs):
        latest = bisect_right(times, start) - 1
        if latest < 0 and any(began <= start <= ended for began, ended in recording.compiling):
            continue  # the autotuner's trials
        index = min(latest, number * len(calls) // len(runs)) if is_one_program else latest
        queued_at, instructions = calls[index] if index >= 0 else _Queued(start, {})
        unknown = Operator(re.sub(r"[._]\d+$", "", name))
        operator = instructions.get(name, instructions.get(re.sub(r"_(\d+)$", r".\1", kernel), unknown))
        if operator is not None and operator.name not in _CONTAINERS:
            recording.work(kernel, operator, start, start + seconds, queued_at)


def _operator_for(name: str, own: list[Operator], parts: list[tuple[str, list[Operator]]]) -> Operator:
    """A fusion stands for its heaviest equation."""
    codes = {code for code, _ in parts}
    computing = [each for code, labels in parts if code in ("dot", "convolution", "custom-call") for each in labels]
    if heavy := next(
        (each for each in computing + own * bool(codes & {"dot", "convolution"}) if each.kind in _HEAVY), None
    ):
        return heavy
    labelled = own + [each for _, labels in parts for each in labels]
    if "convert" in codes and codes <= _MOVES_ONLY:
        return replace(labelled[0] if labelled else Operator(""), name=equations.CAST, kind="cast", shapes=())
    light = next((each for each in labelled if each.kind == "other"), None)
    return light or replace(labelled[0] if labelled else Operator(""), name=re.sub(r"\.\d+$", "", name), kind="other")
