"""What a kernel's name says about it, from the table in kernels.toml."""

import re
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import msgspec


class _KernelRow(msgspec.Struct, forbid_unknown_fields=True):
    pattern: str
    kind: str
    tensor_core: bool | None = None
    fallback: str | None = None


class _DtypeRow(msgspec.Struct, forbid_unknown_fields=True):
    pattern: str
    dtype: str


class _Table(msgspec.Struct):
    kernels: list[_KernelRow]
    dtypes: list[_DtypeRow]


@dataclass(frozen=True)
class Kernel:
    kind: str | None  # None for a name that the table does not know
    dtype: str | None
    tensor_core: bool | None
    alignment: int | None  # in elements
    fallback: str | None


_ALIGNMENT = re.compile(r"_align(\d{1,3})(?!\d)")
_NOISE = re.compile(r"^void |at::native::|\(anonymous namespace\)::|<unnamed>::|cudnn::(\w+::)*")
_LENGTH = re.compile(r"[1-9]\d?(?=[A-Za-z])")
_LONGEST_NAME = 400


@cache
def _table() -> _Table:
    return msgspec.toml.decode(Path(__file__).with_name("kernels.toml").read_bytes(), type=_Table)


@cache
def _in_lower_case(pattern: str) -> re.Pattern[str]:
    """Searching with IGNORECASE takes several times as long."""
    return re.compile(re.sub(r"(?<!\\)[A-Z]", lambda letter: letter[0].lower(), pattern))


@cache
def classify(name: str) -> Kernel:
    table = _table()
    name = name[:_LONGEST_NAME].lower()
    row = next((row for row in table.kernels if _in_lower_case(row.pattern).search(name)), _KernelRow("", ""))
    dtype = next((row.dtype for row in table.dtypes if _in_lower_case(row.pattern).search(name)), None)
    alignment = _ALIGNMENT.search(name)
    return Kernel(row.kind or None, dtype, row.tensor_core, int(alignment[1]) if alignment else None, row.fallback)


def _demangled(name: str) -> str:
    """The profiler leaves very long names mangled. Their longest leading identifier says most."""
    if not name.startswith("_Z"):
        return name
    identifiers: list[str] = []
    position = 0
    while len(identifiers) < 5 and (length := _LENGTH.search(name, position)):
        position = length.end() + int(length[0])
        identifiers.append(name[length.end() : position])
    return max(identifiers, key=len, default="") or name


def short_name(name: str) -> str:
    """The part of a C++ kernel name that identifies it."""
    wrapped = re.search(r"cutlass\w*::Kernel2?<(\w+)>", name)
    if wrapped:
        return wrapped[1]
    name = _NOISE.sub("", _demangled(name))
    functor = re.search(
        r"elementwise_kernel.*?(\w+(?:_kernel_cuda|Functor_\w+|Functor(?!<float, float, float, )))", name
    )
    return functor[1] if functor else re.split(r"[<(]", name)[0][:90].rstrip() or name[:90]
