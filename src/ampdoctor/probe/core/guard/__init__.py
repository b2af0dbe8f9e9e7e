"""The part of a measured job's protection that lives in Python.

Under namespaces the kernel redirects every write. Without them, Python's own writes are redirected here.
"""

from __future__ import annotations

import os

from ...wire import Guarding
from . import checkpoints, files, libraries, renames, sending, trackers
from .overlay import Overlay


def install(plan: Guarding, folder: str) -> None:
    scratch, has_namespaces = plan.scratch, plan.protection == "namespaces"
    if has_namespaces and os.path.exists(os.path.join(scratch, "root")):
        raise RuntimeError("it was started outside the sandbox, as by srun or ssh. Start ampdoctor on that side")
    if has_namespaces:
        renames.install()
    else:
        overlay = Overlay(scratch)
        files.install(overlay)
        libraries.install(overlay)
    checkpoints.note_in(folder)
    trackers.install(os.path.join(folder, "trackers"))
    if not plan.network:
        os.environ["HF_HUB_OFFLINE"] = "1"  # cached models then load at once, with no tries to connect
    if plan.network or not has_namespaces:
        sending.drop_uploads()
    if not plan.network and not has_namespaces:
        sending.refuse_other_machines()
