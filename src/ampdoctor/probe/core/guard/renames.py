"""An ordinary user's overlay cannot rename a folder that was there before, or move a file to another overlay."""

from __future__ import annotations

import errno
import os
import shutil
from typing import Any

from ..patching import Builtin, Function


def install() -> None:
    for name in ("rename", "replace"):
        replacement = Builtin(os, name, _rename)
        os.supports_dir_fd.add(replacement)
        setattr(os, name, replacement)


def _rename(rename: Function, src: Any, dst: Any, **options: Any) -> None:
    try:
        rename(src, dst, **options)
    except OSError as error:
        if error.errno != errno.EXDEV or any(options.values()):
            raise
        if os.path.isdir(src) and not os.path.islink(src):
            if os.path.isdir(dst):
                os.rmdir(dst)  # refuses one that is not empty, as a rename would
            shutil.copytree(src, dst, symlinks=True)
            shutil.rmtree(src)
        else:
            if os.path.lexists(dst):
                os.remove(dst)
            shutil.copy2(src, dst, follow_symlinks=False)
            os.remove(src)
