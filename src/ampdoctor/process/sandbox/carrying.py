"""Decides what one start of the job passes on to the next: finished preprocessing, and compiled code."""

import contextlib
import os
import re
import stat
from collections.abc import Collection, Iterator
from pathlib import Path

from ampdoctor.process.sandbox.inside.mounts import layer_path

# Compilers name their files by content, and so they are safe to keep whenever they were written.
_COMPILED = re.compile(r"/(__pycache__|torchinductor[^/]*|\.triton|\.nv/ComputeCache|torch_extensions|torch/kernels)/")
_COMPILER_VARIABLES = ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR")
_OF_ONE_RUN = re.compile(r"(^|[._-])(lock|pid|log|ckpt)$|events\.out\.tfevents|^checkpoint(?!s$)", re.IGNORECASE)
_COMPILERS_FILE = re.compile(r"\.(py|so|json|cubin|ptx|hsaco|llir|ttir|ttgir|source|best_config|cpp|h)$|^[^.]+$")


def carry_over(layers: Path, target: Path, work_began_ns: int, unfinished: Collection[str]) -> None:
    """Moves the files to keep from `layers` to `target`.

    Those are new files that were complete when the job began its work. A new folder is one thing, such as a cache of
    many files or a run's outputs, and is kept whole or not at all. `unfinished` are files that are open for writing,
    or known to be checkpoints.
    """
    compilers = tuple(
        os.path.join(os.path.realpath(os.environ[name]), "") for name in _COMPILER_VARIABLES if os.environ.get(name)
    )
    units: dict[str, list[Path]] = {}
    spoiled: set[str] = set()
    for file, real in _written(layers):
        unit = _unit_of(real)
        if _COMPILED.search(real) or (real.startswith(compilers) and _is_compilers(real, compilers)):
            unit = real
            is_complete = real not in unfinished and not real.endswith("lock")
        else:
            is_complete = real not in unfinished and file.lstat().st_ctime_ns < work_began_ns
            if _OF_ONE_RUN.search(file.name) and is_complete:
                continue
        if not is_complete or (os.path.lexists(real) and not real.endswith(".pyc")):
            spoiled.add(unit)
        units.setdefault(unit, []).append(file)
    for unit in units.keys() - spoiled:
        for file in units[unit]:
            with contextlib.suppress(OSError):
                (target / file.relative_to(layers)).parent.mkdir(parents=True, exist_ok=True)
                file.rename(target / file.relative_to(layers))


def _written(layers: Path) -> Iterator[tuple[Path, str]]:
    """Each file, and where the job saw it. The marks of deleted files are devices."""
    for layer in layers.iterdir() if layers.is_dir() else ():
        for folder, folders, names in os.walk(layer):
            for file in (Path(folder, name) for name in (*names, *folders)):
                if stat.S_IFMT(file.lstat().st_mode) in (stat.S_IFREG, stat.S_IFLNK):
                    yield file, os.path.join(layer_path(layer.name), file.relative_to(layer))


def _unit_of(real: str) -> str:
    """The outermost folder that the job has made around the file, or else the file. `~/.cache` holds many things."""
    parent = os.path.dirname(real)
    while not os.path.isdir(parent) and os.path.basename(parent) != ".cache":
        real, parent = parent, os.path.dirname(parent)
    return real


def _is_compilers(real: str, folders: tuple[str, ...]) -> bool:
    """The variable may name a folder that holds the job's outputs too."""
    inside = next(real[len(folder) :] for folder in folders if real.startswith(folder))
    return bool(
        re.search(r"[a-z0-9_-]{40}", inside, re.IGNORECASE) and _COMPILERS_FILE.search(os.path.basename(inside))
    )
