"""Gets the probe into the job's Python, even where a wrapper script sets PYTHONPATH anew."""

import contextlib
import hashlib
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path

from ampdoctor.process.workspace import home

BOOT = Path(__file__).parent.parent / "probe" / "boot"
PLAN_VARIABLE = "AMPDOCTOR_PLAN"

_LAUNCHERS = (
    "python",
    "python3",
    *(f"python3.{minor}" for minor in range(9, 16)),
    "torchrun",
    "accelerate",
    "deepspeed",
)
_SHIM = """\
#!/bin/sh
# Puts ampdoctor's probe back on PYTHONPATH, and runs the next program of this name on PATH.
case ":$PYTHONPATH:" in :{boot}:*) ;; *) export PYTHONPATH={boot}${{PYTHONPATH:+:$PYTHONPATH}} ;; esac
set -f; IFS=:
for folder in $PATH; do
    program=${{folder:-.}}/${{0##*/}}
    if [ -f "$program" ] && [ -x "$program" ] && [ ! -e "$folder/ampdoctor.bash" ]; then exec "$program" "$@"; fi
done
echo "${{0##*/}}: command not found" >&2
exit 127
"""
# The job has taken this process's place. A script that is slow to import torch gets a warning too, and no more.
_WATCHER = """\
import os, sys, time, psutil
job, mark, began = psutil.Process(int(sys.argv[1])), sys.argv[2], time.monotonic()
if os.fork():
    os._exit(0)
def is_running():
    try:
        return job.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False
while os.path.exists(mark) and is_running() and time.monotonic() < began + 120:
    time.sleep(0.05)
if os.path.exists(mark):
    os.remove(mark)
    print(sys.argv[3].format("so far runs" if is_running() else "ran"), file=sys.stderr)
"""
_UNATTACHED = {
    "apply": "ampdoctor: the job {} WITHOUT its recipe, since no Python that ampdoctor reached has imported its "
    "framework. Put `ampdoctor apply` on the line of your wrapper that starts Python, "
    "or call ampdoctor.apply() in the script.",
    "watch": "ampdoctor: the job {} UNWATCHED, since no Python that ampdoctor reached has imported torch. Put "
    "`ampdoctor watch` on the line of your wrapper that starts Python.",
}


def through_wrappers(environment: Mapping[str, str]) -> dict[str, str]:
    """Variables under which a shell finds our shims first. Bash's functions win even after an `activate`."""
    shim = _SHIM.format(boot=shlex.quote(str(BOOT)))
    names = [
        name for name in _LAUNCHERS if name in ("python", "python3") or shutil.which(name, path=environment.get("PATH"))
    ]
    earlier = f". {shlex.quote(environment['BASH_ENV'])}\n" if environment.get("BASH_ENV") else ""
    folder = home() / "shims" / hashlib.sha256(os.fsencode(repr((shim, names, earlier)))).hexdigest()[:12]
    functions = "".join(
        f'{name}() {{ {shlex.quote(str(folder / name))} "$@"; }}\n' for name in names if "." not in name
    )
    with contextlib.suppress(OSError):
        if not folder.exists():
            folder.parent.mkdir(0o700, parents=True, exist_ok=True)
            draft = Path(tempfile.mkdtemp(dir=folder.parent))
            (draft / "ampdoctor.bash").write_text(earlier + functions)
            for name in names:
                (draft / name).write_text(shim)
                (draft / name).chmod(0o700)
            draft.rename(folder)
    if not os.access(folder / "python", os.X_OK):
        return {}
    return {
        "PATH": f"{folder}{os.pathsep}{environment.get('PATH', os.defpath)}",
        "BASH_ENV": str(folder / "ampdoctor.bash"),
    }


def start_up_files(command: list[str], environment: Mapping[str, str]) -> dict[str, str]:
    """A `.pth` file for each environment in reach, for a sandbox to add. They serve a full path and `python -I`."""
    words = [word for argument in command for word in argument.split() if "/bin/" in word]
    programs = [Path(word).parent for word in words] + [
        Path(each) for each in environment.get("PATH", "").split(os.pathsep)
    ]
    prefixes = {folder.absolute().parent for folder in programs} | {Path(sys.prefix)}
    with contextlib.suppress(OSError):
        prefixes |= {marker.parent for marker in Path.cwd().glob("*/pyvenv.cfg")}
    line = f"import os, runpy; {PLAN_VARIABLE!r} in os.environ and runpy.run_path({str(BOOT / 'sitecustomize.py')!r})\n"
    patterns = ("lib/python3*/*-packages", "envs/*/lib/python3*/site-packages")
    sites = [site.resolve() for prefix in prefixes for pattern in patterns for site in prefix.glob(pattern)]
    return {str(site / "ampdoctor-probe.pth"): line for site in sites}


def warn_unless_attached(command_name: str) -> str:
    """Starts a watcher for the job that is about to replace this process. Gives a file for the probe to remove."""
    handle, mark = tempfile.mkstemp(prefix="ampdoctor-")
    os.close(handle)
    command = [sys.executable, "-c", _WATCHER, str(os.getpid()), mark, _UNATTACHED[command_name]]
    subprocess.run(command, stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL, start_new_session=True, check=False)
    return mark
