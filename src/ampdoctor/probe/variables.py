"""Notes where the script sets environment variables, and keeps it from setting those that a remedy unsets."""

from __future__ import annotations

import os
from collections.abc import Collection
from typing import Any

from .frames import Site, user_site
from .patching import Builtin, Function

set_at: dict[str, Site] = {}


def watch(unset: Collection[str]) -> None:
    """Native libraries read what `putenv` sets. `os.environ` still takes the value, for a script that reads it back."""
    for name in unset:
        os.environ.pop(name, None)  # a launcher or a shell script may have set it again

    def putenv(original: Function, key: Any, value: Any) -> None:
        name = os.fsdecode(key)
        if site := user_site():
            set_at[name] = site
        if name not in unset:
            original(key, value)

    os.putenv = Builtin(os, "putenv", putenv)
