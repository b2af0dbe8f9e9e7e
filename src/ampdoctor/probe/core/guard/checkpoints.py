"""Notes the files in which the script saves a model before its first step, so that no later start resumes from them."""

from __future__ import annotations

import errno
import io
import os
from typing import Any

from ..imports import when_imported
from ..patching import Function, Patches


def note_in(folder: str) -> None:
    def save(original: Function, obj: Any, f: Any, *args: Any, **kwargs: Any) -> Any:
        name = f if isinstance(f, (str, os.PathLike)) else getattr(f, "name", None)
        if isinstance(name, (str, os.PathLike)) and _holds_model(obj):
            with io.FileIO(os.path.join(folder, "unfinished"), "a") as log:
                log.write(os.fsencode(os.path.realpath(name)) + b"\0")
        try:
            return original(obj, f, *args, **kwargs)
        except RuntimeError as error:
            # torch leaves the path out, and the sandbox needs it to make that place writable.
            if os.strerror(errno.EOVERFLOW) in str(error) and isinstance(name, (str, os.PathLike)):
                raise OSError(errno.EOVERFLOW, os.strerror(errno.EOVERFLOW), os.path.abspath(name)) from error
            raise

    when_imported("torch", lambda torch: Patches().wrap(torch, "save", save))


def _holds_model(value: Any, depth: int = 2) -> bool:
    """A module's state dict has `_metadata`, and an optimizer's has `param_groups`."""
    if (
        hasattr(value, "_metadata")
        or hasattr(value, "state_dict")
        or (isinstance(value, dict) and "param_groups" in value)
    ):
        return True
    members = list(value.values()) if isinstance(value, dict) else value if isinstance(value, (list, tuple)) else ()
    return depth > 0 and any(_holds_model(member, depth - 1) for member in members[:32])
