"""The folder in which a run keeps its record, the script's log and its traces."""

import contextlib
import fcntl
import os
import re
import shutil
import tempfile
import time
from pathlib import Path

from ampdoctor.errors import BadInput

_MOST_BYTES, _MOST_RUNS = 1 << 30, 200
_RUN_NAME = re.compile(r"\d{8}-\d{6}-")


def home() -> Path:
    state = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")
    return Path(os.environ.get("AMPDOCTOR_HOME") or Path(state, "ampdoctor")).absolute()


def new_run_folder(words: list[str]) -> Path:
    script = next((Path(word).stem for word in words if word.endswith(".py")), words[-1] if words else "run")
    prefix = f"{time.strftime('%Y%m%d-%H%M%S')}-{re.sub(r'[^A-Za-z0-9_]+', '', script)[:30]}-"
    try:
        runs = home() / "runs"
        runs.mkdir(0o700, parents=True, exist_ok=True)
        folder = Path(tempfile.mkdtemp(prefix=prefix, dir=runs))
        _claim(folder)  # for as long as this process lives
        _remove_old_runs(runs)
        return folder
    except OSError:
        try:
            return Path(tempfile.mkdtemp(prefix=f"ampdoctor-{prefix}"))
        except OSError as error:
            raise BadInput(
                f"Cannot make a folder for this run ({error}). Set AMPDOCTOR_HOME to a writable one."
            ) from error


def _claim(folder: Path) -> int | None:
    """None for the folder of a run that is still going on."""
    handle = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        os.close(handle)
        return None
    except OSError:
        pass  # this file system has no locks
    return handle


def _remove_old_runs(runs: Path) -> None:
    """The newest stay whole. Older ones keep their record and recipe, which are small, until there are too many."""
    total = 0
    newest_first = sorted((folder for folder in runs.iterdir() if _RUN_NAME.match(folder.name)), reverse=True)
    for number, folder in enumerate(newest_first):
        with contextlib.suppress(OSError):
            if (handle := _claim(folder)) is None:
                continue
            os.close(handle)
            sizes = {file: file.lstat().st_size for file in folder.rglob("*") if not file.is_dir()}
            if total + sum(sizes.values()) > _MOST_BYTES // 2:
                for file in [file for file in sizes if file.name not in ("record.json", "recipe.toml")]:
                    file.unlink()
                    del sizes[file]
            if number >= _MOST_RUNS or total + sum(sizes.values()) > _MOST_BYTES:
                shutil.rmtree(folder)
            else:
                total += sum(sizes.values())


def latest_record() -> Path:
    records = sorted((home() / "runs").glob("*/record.json"), key=lambda path: path.stat().st_mtime)
    if not records:
        raise BadInput(f"No run is saved in {home()}. Pass a record's file, or start with `ampdoctor run train.py`.")
    return records[-1]


def free_name(stem: str, suffix: str) -> Path:
    """A default output never replaces a file."""
    path, number = Path(stem + suffix), 1
    while path.exists():
        number += 1
        path = Path(f"{stem}-{number}{suffix}")
    return path
