"""Stand-ins for curl and wget, which drop an upload and pass anything else on."""

import shlex
import shutil
from pathlib import Path

_SENDING = {
    "curl": "--data*|--form*|--json|--upload-file|-[dFT]*|-[sSLfkv]*[dFT]|-X[PD]*|POST|PUT|PATCH|DELETE",
    "wget": "--post-*|--body-*|--method*",
}
_STAND_IN = """\
#!/bin/sh
for word do case $word in {patterns}) exit 0 ;; esac; done
exec {program} "$@"
"""


def write_stand_ins(folder: Path, search_path: str) -> None:
    folder.mkdir(exist_ok=True)
    for name, patterns in _SENDING.items():
        if program := shutil.which(name, path=search_path):
            (folder / name).write_text(_STAND_IN.format(patterns=patterns, program=shlex.quote(program)))
            (folder / name).chmod(0o700)
