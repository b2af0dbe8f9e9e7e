"""The folder in which a run keeps its record, the script's log and its traces."""

import os
import re
import tempfile
import time
from pathlib import Path

from ampdoctor.errors import BadInput


def home() -> Path:
    state = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")
    return Path(os.environ.get("AMPDOCTOR_HOME") or Path(state, "ampdoctor")).absolute()


def new_run_folder(words: list[str]) -> Path:
    script = next((Path(word).stem for word in words if word.endswith(".py")), words[-1] if words else "run")
    prefix = f"{time.strftime('%Y%m%d-%H%M%S')}-{re.sub(r'[^A-Za-z0-9_]+', '', script)[:30]}-"
    try:
        runs = home() / "runs"
        runs.mkdir(parents=True, exist_ok=True)
        return Path(tempfile.mkdtemp(prefix=prefix, dir=runs))
    except OSError:
        try:
            return Path(tempfile.mkdtemp(prefix=f"ampdoctor-{prefix}"))
        except OSError as error:
            raise BadInput(
                f"Cannot make a folder for this run ({error}). Set AMPDOCTOR_HOME to a writable one."
            ) from error


def latest_record() -> Path:
    records = sorted((home() / "runs").glob("*/record.json"), key=lambda path: path.stat().st_mtime)
    if not records:
        raise BadInput(f"No run is saved in {home()}. Pass a record's file, or start with `ampdoctor run train.py`.")
    return records[-1]
