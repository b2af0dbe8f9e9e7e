"""Sends libraries that open files in native code through the overlay."""

from __future__ import annotations

import os
from functools import partial
from typing import Any

from ..imports import when_imported
from ..patching import Function, Patches
from .overlay import Overlay

READ, REPLACE, UPDATE = "read", "replace", "update"
# Module, class or "", function, position and name of the path argument, and what happens to the file.
_FUNCTIONS = [
    ("torch", "", "save", 1, "f", REPLACE),
    ("torch.serialization", "", "save", 1, "f", REPLACE),
    ("torch", "", "load", 0, "f", READ),
    ("torch.jit", "RecursiveScriptModule", "save", 1, "f", REPLACE),
    ("torch.jit", "", "load", 0, "f", READ),
    ("safetensors", "", "serialize_file", 1, "filename", REPLACE),
    ("safetensors", "", "safe_open", 0, "filename", READ),
    ("cv2", "", "imwrite", 0, "filename", REPLACE),
    ("pyarrow.parquet", "", "write_table", 1, "where", REPLACE),
    ("sqlite3", "", "connect", 0, "database", UPDATE),
    ("sqlite3.dbapi2", "", "connect", 0, "database", UPDATE),
]


def install(overlay: Overlay) -> None:
    for module, owner, function, position, keyword, access in _FUNCTIONS:
        around = partial(_redirect, overlay, position, keyword, access)
        when_imported(module, partial(_wrap, owner, function, around))
    when_imported("h5py", partial(_wrap, "File", "__init__", partial(_open_hdf5, overlay)))


def _wrap(owner: str, function: str, around: Function, module: Any) -> None:
    Patches().wrap(getattr(module, owner, None) if owner else module, function, around)


def _redirect(
    overlay: Overlay, position: int, keyword: str, access: str, call: Function, /, *args: Any, **kwargs: Any
) -> Any:
    if len(args) > position:
        args = (*args[:position], _path(overlay, args[position], access), *args[position + 1 :])
    elif keyword in kwargs:
        kwargs[keyword] = _path(overlay, kwargs[keyword], access)
    return call(*args, **kwargs)


def _path(overlay: Overlay, path: Any, access: str) -> Any:
    if not isinstance(path, (str, os.PathLike)) or path in ("", ":memory:"):
        return path
    if access == READ:
        return overlay.for_reading(path)
    if access == UPDATE and isinstance(path, str) and path.startswith("file:"):
        name, _, query = path[len("file:") :].partition("?")
        read_only = "mode=ro" in query or "mode=memory" in query or "immutable=1" in query
        return path if read_only else f"file:{_path(overlay, name, UPDATE)}?{query}"
    return overlay.for_writing(path, keep=access == UPDATE)


def _open_hdf5(
    overlay: Overlay, construct: Function, file: Any, name: Any, mode: str = "r", *args: Any, **kwargs: Any
) -> Any:
    access = {"r": READ, "w": REPLACE}.get(mode, UPDATE)
    return construct(file, _path(overlay, name, access), mode, *args, **kwargs)
