"""Tells the user's code from libraries."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator
from functools import cache
from inspect import CO_OPTIMIZED
from itertools import islice
from types import FrameType
from typing import Any

from ..wire import Site as Site

_STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep
_AMPDOCTOR = os.path.abspath(os.path.join(__file__, "..", "..", "..")) + os.sep
_OWN_REFERENCES = 3  # any more mean that the script keeps its `locals()`


# These are often run from a checkout, and their lines are no more the user's for that.
_FRAMEWORKS = (
    *("torch", "torchvision", "transformers", "accelerate", "diffusers", "peft", "timm", "deepspeed", "apex"),
    *("lightning", "lightning_fabric", "pytorch_lightning", "hydra"),
    *("jax", "flax", "optax", "equinox", "keras", "tensorflow", "mxnet"),
)


@cache
def is_users(filename: str) -> bool:
    packages = [str(vars(sys.modules[name]).get("__file__")) for name in _FRAMEWORKS if sys.modules.get(name)]
    folders = tuple(file[: -len("__init__.py")] for file in packages if file.endswith("__init__.py"))
    return not filename.startswith(folders) and is_outside_libraries(filename)


def is_outside_libraries(filename: str) -> bool:
    if filename.startswith("<"):
        return sys.argv[:1] == ["-c"] if filename == "<string>" else filename.startswith("<ipython")
    if filename.startswith(_AMPDOCTOR):
        return filename.startswith(os.path.join(_AMPDOCTOR, "examples"))
    if "site-packages" in filename or "dist-packages" in filename:
        # `run -m package` makes an installed package the user's code.
        spec = getattr(sys.modules.get("__main__"), "__spec__", None)
        return spec is not None and f"-packages{os.sep}{spec.name.partition('.')[0]}{os.sep}" in filename
    return not filename.startswith(_STANDARD_LIBRARY) and "torchinductor_" not in filename


def all_frames() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        yield frame
        frame = frame.f_back


def user_frames() -> Iterator[FrameType]:
    """Innermost first."""
    return (frame for frame in all_frames() if is_users(frame.f_code.co_filename))


def locals_of(frame: FrameType) -> dict[str, Any]:
    """Before Python 3.13, a look at a function's variables keeps their values alive until it returns."""
    snapshot, code = frame.f_locals, frame.f_code
    values = dict(snapshot)
    # After a trace function, Python writes the snapshot back, and would delete what it lacks.
    is_a_copy = code.co_flags & CO_OPTIMIZED and type(snapshot) is dict and not (sys.gettrace() or sys.getprofile())
    if is_a_copy and sys.getrefcount(snapshot) <= _OWN_REFERENCES:
        for name in (*code.co_varnames, *code.co_cellvars, *code.co_freevars):
            snapshot.pop(name, None)
    return values


def variables_of(frame: FrameType) -> dict[str, Any]:
    return {**frame.f_globals, **locals_of(frame)}


def end_tracing(previous: Any) -> None:
    sys.settrace(previous)
    for frame in user_frames():
        frame.f_trace = None
        locals_of(frame)  # tracing has left a snapshot


def site_of(frame: FrameType) -> Site:
    filename = frame.f_code.co_filename
    return filename if filename.startswith("<") else os.path.abspath(filename), frame.f_lineno


def user_site() -> Site | None:
    return next(map(site_of, user_frames()), None)


def is_imported_by_user() -> bool:
    """Asked as an import ends. Libraries import whatever framework they find installed."""
    files = (frame.f_code.co_filename for frame in all_frames())
    return is_users(next((file for file in files if not file.startswith(("<frozen", _AMPDOCTOR))), "<none>"))


def is_called_by_user(*through: str) -> bool:
    """Directly, or through these packages. What another library does is not the user's to change."""
    ours = (*through, __name__.partition(".")[0])
    outside = (frame for frame in all_frames() if str(frame.f_globals.get("__name__")).partition(".")[0] not in ours)
    return any(is_users(frame.f_code.co_filename) for frame in islice(outside, 1))
