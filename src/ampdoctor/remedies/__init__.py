"""The remedies, a folder each. `channels-last` lives in channels_last/.

In a folder, `spec.py` says what the remedy is, when to try it and how to write it into the source. It needs no torch.
A file for each framework, such as `torch.py`, holds its preconditions and its implementation. That runs inside the
user's process, as the probe does.
"""

from __future__ import annotations

import importlib
import pkgutil
from functools import cache
from typing import Any

from .spec import Spec


@cache
def catalog() -> dict[str, Spec[Any]]:
    folders = sorted(found.name for found in pkgutil.iter_modules(__path__) if found.ispkg)
    return {folder.replace("_", "-"): importlib.import_module(f"{__name__}.{folder}.spec").SPEC for folder in folders}
