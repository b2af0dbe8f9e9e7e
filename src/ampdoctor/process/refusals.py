"""Recognises a failure that the sandbox has caused, and says what is in force."""

import os
import re

from ampdoctor.process.ended import Ended
from ampdoctor.process.sandbox.inside.supervisor import SET_UP_FAILED
from ampdoctor.process.sandbox.sandbox import Sandbox

_NO_NETWORK = re.compile(
    r"Network is unreachable|name resolution|Name or service not known|Could not resolve host|unable to resolve host|"
    r"Connection refused|(Failed to|Couldn't|Unable to) (connect|reach)|Offline ?mode|HF_HUB_OFFLINE|"
    r"LocalEntryNotFound|Error downloading|client socket has (timed out|failed)",
    re.IGNORECASE,
)
_UNOWNED = re.compile(r"Value too large for defined data type(?:: ['\"](.+?)['\"])?")
_BY_LANDLOCK = re.compile(r"Permission denied|cannot be opened|Invalid cross-device link")
_FULL = (
    "The script's writes filled the disk that holds {}; your files are intact. A file that it opens for update is "
    "copied there whole, so open large data read-only, or set AMPDOCTOR_HOME to a larger disk."
)
_NOT_REDIRECTED = (
    "The sandbox cannot redirect this change to a mount point or to another owner's folder. Point the script's output "
    "to a folder of your own."
)
_READ_ONLY = (
    "The script wrote to a file system that is read-only, or that the sandbox can only make read-only. Point its "
    "output to another folder."
)
_REFUSED = (
    "This system forbids namespaces, so Landlock protects your files, and it refused a write that was not Python's. "
    "Leave that write out, or allow user namespaces. Loader workers also need /dev/shm to hold no files of yours. "
    "--no-sandbox lets such writes through."
)
_PROTECTIONS = {
    "namespaces": "The script ran in a kernel sandbox: its writes went to a scratch folder, which is now deleted",
    "landlock": "The script ran under Landlock: the kernel refused its writes, and Python's went to a scratch folder",
    "python": "The script ran with NO sandbox: only Python's own writes were kept from your files",
}


def describe(sandbox: Sandbox) -> str:
    if sandbox.has_network:
        network = "It had the network, with trackers and HTTP uploads off"
    elif sandbox.protection == "namespaces":
        network = "It had no network"
    else:
        network = "Python was kept from other machines and from HTTP uploads; other programs were not"
    return f"{_PROTECTIONS[sandbox.protection]}. {network}."


def prepare_for(ended: Ended, sandbox: Sandbox) -> bool:
    """An ordinary user's overlay cannot copy up what another owns. Tells whether the next launch will fare better."""
    paths = _UNOWNED.findall(_evidence(ended))
    named = next(filter(None, paths), None)
    return bool(paths) and sandbox.prepare(named and os.path.abspath(named))


def explain(ended: Ended, sandbox: Sandbox) -> str | None:
    text = _evidence(ended)
    if ended.code == SET_UP_FAILED and not ended.statuses:
        return f"The script could not be started in its sandbox ({ended.output.strip().removeprefix('ampdoctor: ')})."
    if "No space left on device" in text or "Disk quota exceeded" in text:
        return _FULL.format(sandbox.scratch.parent)
    if not sandbox.has_network and _NO_NETWORK.search(text):
        return "The script needs the network, which is off while it is measured: pass --network to let it download."
    if sandbox.protection == "namespaces" and (_UNOWNED.search(text) or "Device or resource busy" in text):
        return _NOT_REDIRECTED
    if sandbox.protection == "namespaces" and "Read-only file system" in text:
        return _READ_ONLY
    return _REFUSED if sandbox.protection == "landlock" and _BY_LANDLOCK.search(text) else None


def _evidence(ended: Ended) -> str:
    """Where Python named its error, warnings in the output must not pass for the cause."""
    return "" if ended.is_clean else ended.causes or ended.error or ended.output
