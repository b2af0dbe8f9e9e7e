"""Nsight Systems SQLite exports, and reports that `nsys` can turn into one."""

import re
import shlex
import shutil
import sqlite3
import subprocess
import tempfile
from collections import Counter
from contextlib import closing
from pathlib import Path

from ampdoctor.errors import BadInput
from ampdoctor.record.profile import Device
from ampdoctor.traces.signature import RawSignature
from ampdoctor.traces.source import Source
from ampdoctor.traces.timeline import Interned, SpanKind, Timeline, TimelineBuilder, WorkKind

SQLITE_MAGIC = b"SQLite format 3\0"
_KERNELS = "CUPTI_ACTIVITY_KIND_KERNEL"
_GRAPHS = "CUPTI_ACTIVITY_KIND_GRAPH_TRACE"
_GRAPH = "a whole CUDA graph"
_NOT_INSIDE_GRAPHS = (
    "It shows CUDA graphs as a whole, so their kernels were not examined. Record with --cuda-graph-trace=node."
)
_RUNTIME = "CUPTI_ACTIVITY_KIND_RUNTIME"
_COPY_NAMES = {1: "Memcpy HtoD", 2: "Memcpy DtoH"}
_EMITTED_OPERATOR = re.compile(
    r"(.+?)(?:, seq = (\d{1,18}))?(?:, op_id = \d+)?(?:, sizes = (\[.*?\]\]|\[\]))?(?:, input_op_ids.*)?"
)
_STEP = re.compile(r"(?:train(?:ing)?[ _]?)?(?:step|iter(?:ation)?|batch)[ _#:]*\d+", re.I)


def is_report(head: bytes, path: Path) -> bool:
    return head.startswith(b"NVIDIA Tegra Profiler Report") or (
        path.suffix in (".nsys-rep", ".qdrep") and b"\0" in head[:4096]
    )


def read_report(path: Path) -> Timeline:
    nsys = shutil.which("nsys")
    if nsys is None:
        command = shlex.join(["nsys", "export", "--type", "sqlite", str(path)])
        raise BadInput(
            f"{path} is an Nsight Systems report, and `nsys` is not on PATH. Where it is installed, run\n"
            f"  {command}\nand pass the .sqlite file."
        )
    with tempfile.TemporaryDirectory(prefix="ampdoctor-") as folder:
        export = Path(folder, "export.sqlite")
        command_line = [nsys, "export", "--type", "sqlite", "--output", str(export), str(path.absolute())]
        result = subprocess.run(command_line, capture_output=True, text=True, errors="replace", check=False)
        if result.returncode or not export.exists():
            raise BadInput(
                f"`nsys export` could not read {path}: {(result.stderr or result.stdout).strip()[-500:]}\n"
                "Export it with an nsys at least as new as the one that recorded it."
            )
        return _read_database(export, path)


def read(source: Source) -> Timeline:
    with source.path.open("rb") as file:
        if file.read(len(SQLITE_MAGIC)) == SQLITE_MAGIC:
            return _read_database(source.path, source.path)
    with tempfile.NamedTemporaryFile(prefix="ampdoctor-") as unpacked:
        unpacked.writelines(source.chunks())
        unpacked.flush()
        return _read_database(Path(unpacked.name), source.path)


def _read_database(path: Path, shown: Path) -> Timeline:
    try:
        with closing(sqlite3.connect(f"{path.absolute().as_uri()}?mode=ro&immutable=1", uri=True)) as database:
            database.text_factory = lambda raw: raw.decode(errors="replace")
            # Tables without rows are usually absent.
            tables = {name for (name,) in database.execute("SELECT name FROM sqlite_master WHERE type = 'table'")}
            if "StringIds" not in tables:
                raise BadInput(
                    f"{shown} is an SQLite database, but not an Nsight Systems export. "
                    "Make one with `nsys export --type sqlite REPORT.nsys-rep`."
                )
            return _Export(database, tables).timeline()
    except (sqlite3.Error, TypeError) as error:
        raise BadInput(f"{shown} is truncated or damaged ({error}). Export or copy it again.") from error


class _Export:
    def __init__(self, database: sqlite3.Connection, tables: set[str]) -> None:
        self._database, self._tables = database, tables
        self._strings: dict[int, str] = dict(database.execute("SELECT id, value FROM StringIds"))
        self._builder = TimelineBuilder()
        self._busy: Counter[int] = Counter()  # by device
        # Correlation ids repeat across processes.
        self._links: Interned[tuple[int, int]] = Interned()

    def timeline(self) -> Timeline:
        self._add_work(_KERNELS, "demangledName", WorkKind.KERNEL)
        self._add_work(_GRAPHS, "NULL", WorkKind.KERNEL)
        self._add_work("CUPTI_ACTIVITY_KIND_MEMCPY", "copyKind", WorkKind.COPY)
        self._add_work("CUPTI_ACTIVITY_KIND_MEMSET", "0", WorkKind.FILL)
        for start, end, thread, correlation, name in self._select(_RUNTIME, "globalTid, correlationId, nameId"):
            call = re.sub(r"(_ptsz)?_v\d+$", "", self._strings.get(name, ""))
            link = self._links[thread >> 24, correlation]
            self._builder.add_span(call, SpanKind.RUNTIME, thread, start / 1e3, (end - start) / 1e3, link=link)
        self._add_ranges()
        timeline = self._builder.finish("nsys", self._device())
        timeline.warnings += [_NOT_INSIDE_GRAPHS] * (_GRAPH in timeline.names)
        return timeline

    def _select(self, table: str, columns: str) -> sqlite3.Cursor | tuple[()]:
        if table not in self._tables:
            return ()
        return self._database.execute(f'SELECT start, "end", {columns} FROM {table} WHERE "end" IS NOT NULL')

    def _add_work(self, table: str, name_column: str, kind: WorkKind) -> None:
        columns = f"deviceId, globalPid, correlationId, {name_column}"
        for start, end, device, process, correlation, name in self._select(table, columns):
            if kind is WorkKind.KERNEL:
                label = _GRAPH if table == _GRAPHS else self._strings.get(name, "unnamed")
            else:
                label = _COPY_NAMES.get(name, "Memcpy") if kind is WorkKind.COPY else "Memset"
            self._busy[device] += end - start
            link = self._links[(process or 0) >> 24, correlation]
            self._builder.add_work(label, kind, (process, device), start / 1e3, (end - start) / 1e3, link)

    def _add_ranges(self) -> None:
        builder = self._builder
        for start, end, thread, text, text_id in self._select("NVTX_EVENTS", "globalTid, text, textId"):
            name = str(text or self._strings.get(text_id, ""))
            kind, signature, sequence = SpanKind.ANNOTATION, 0, -1
            emitted = _EMITTED_OPERATOR.fullmatch(name)
            if emitted and emitted[1] != name:
                name, kind, sequence = emitted[1], SpanKind.OPERATOR, int(emitted[2] or -1)
                signature = builder.signatures[RawSignature((emitted[3] or "").encode())]
            elif _STEP.fullmatch(name):
                name = f"ProfilerStep#{name}"
            builder.add_span(name, kind, thread, start / 1e3, (end - start) / 1e3, signature, sequence)

    def _device(self) -> Device | None:
        if "TARGET_INFO_GPU" not in self._tables:
            return None
        try:
            rows = self._database.execute("SELECT name, computeMajor, computeMinor, id FROM TARGET_INFO_GPU").fetchall()
        except sqlite3.OperationalError:  # older schemas lack these columns
            return None
        # With cards of one kind it does not matter which was used, or how CUDA numbers them.
        used = max(self._busy, key=self._busy.__getitem__, default=None)
        row = next((each for each in rows if each[3] == used or len({other[:3] for other in rows}) == 1), None)
        return Device("cuda", str(row[0]), (int(row[1]), int(row[2]))) if row and row[1] is not None else None
