"""Judges the pasted output of `python -m torch.utils.collect_env`."""

import re
from pathlib import Path

from ampdoctor.errors import BadInput
from ampdoctor.hardware.devices import capability_of, supports
from ampdoctor.record.environment import Environment
from ampdoctor.record.profile import HALF, Device
from ampdoctor.record.results import Note
from ampdoctor.record.run import Record
from ampdoctor.rules.speed import wrong_device
from ampdoctor.traces.source import Source
from ampdoctor.traces.tables import unquoted_lines
from ampdoctor.workflows.check.support import defect_notes, unsupported_dtypes

_LONGEST_PASTE = 1 << 20
_VERSION = r"(\d[\w.+]*)"
_VERSIONS = {
    "torch": rf"PyTorch version: ?{_VERSION}",
    "cuda": rf"CUDA used to build PyTorch: ?{_VERSION}",  # "CUDA runtime version" is the system's, not torch's
    "rocm": rf"ROCM used to build PyTorch: ?{_VERSION}",
    "python": rf"Python version: ?{_VERSION}",
    "driver": rf"Nvidia driver version: ?{_VERSION}",
    "cudnn": rf"nvidia[-_]cudnn[-_]cu\d+(?:==| ){_VERSION}",  # the wheel's, which is the one that torch loads
}
_NEXT_KEY = r"(?= GPU \d+:| Nvidia driver| cuDNN version| HIP runtime| MIOpen| Is XNNPACK|$)"


def judge_paste(path: Path) -> Record:
    raw = Source(path).text()
    if len(raw) > _LONGEST_PASTE:
        raise BadInput(f"{path} is over 1 MB, the limit for a collect_env paste. For a profile use `ampdoctor trace`.")
    # Pastes lose their line breaks, and gain emphasis.
    text = " ".join(re.sub(r"[*`\"]|<[^>]{1,20}>", " ", " ".join(unquoted_lines(raw))).split()).replace(" :", ":")
    text = re.sub(r" MIG \S+ Device \d+:", "", text)
    versions = {
        name: found[1].rstrip(".") for name, pattern in _VERSIONS.items() if (found := re.search(pattern, text, re.I))
    }
    if "torch" not in versions and (listed := re.search(rf"\] torch=={_VERSION}", text)):
        versions["torch"] = listed[1]
    gpus, cpu = _gpus(text, "rocm" in versions), _cpu(text)
    if "torch" not in versions and not gpus:
        raise BadInput(f"{path} is not the output of collect_env. Make that with `python -m torch.utils.collect_env`.")

    available = re.search(r"Is CUDA available: ?(True|Yes|False|No)", text, re.I)
    usable = available is None or available[1].lower() in ("true", "yes")
    if not gpus and available and usable:
        gpus = [Device("rocm" if "rocm" in versions else "cuda")]
    # CUDA takes the fastest card first, while the paste lists them by slot.
    gpus.sort(key=lambda each: each.capability or (0, 0), reverse=True)
    device = gpus[0] if gpus else cpu
    environment = Environment(device, cpu, bool(gpus) and usable, versions=versions)
    record = Record(command="check", target=[str(path)], environment=environment, notes=defect_notes(environment))
    if gpus and not usable:
        cause = "cannot reach it" if "cuda" in versions else "was built without CUDA"
        summary = f"There is a {gpus[0].name}, but this torch {cause}, so all work runs on the CPU."
        record.findings.append(wrong_device.RULE.finding(summary, "Install a CUDA build that suits the driver."))
    record.findings += unsupported_dtypes(device, HALF)
    if "torch" not in versions:
        record.notes.append(
            Note("missing", "The paste gives no torch version, so defects of the build were not checked.")
        )
    if supports(device, "tf32"):
        record.notes.append(
            Note(
                "tf32-baseline",
                "fp32 convolutions already use TF32 on this GPU, so a CNN gains less from half precision.",
            )
        )
    record.verdict = _verdict(device, record)
    return record


def _gpus(text: str, is_rocm: bool) -> list[Device]:
    names = re.findall(rf"GPU \d+: (.{{1,60}}?){_NEXT_KEY}", text, re.I)
    names = names or re.findall(rf"GPU models and configuration: (.{{1,60}}?){_NEXT_KEY}", text, re.I)
    names = [name.strip() for name in names if not re.match(r"Could not collect|No CUDA|N/A|Nvidia driver", name, re.I)]
    return [
        Device("rocm", name) if is_rocm else Device("cuda", name, capability_of(name)) for name in dict.fromkeys(names)
    ]


def _cpu(text: str) -> Device:
    name = re.search(r"Model name: (.{1,60}?)(?= (?:BIOS|CPU family|Stepping|Model|Thread|CPU MHz|Flags)\b|$)", text)
    flags = re.search(r"Flags: ((?:[a-z0-9_]+ ?)+)", text)
    relevant = [flag for flag in flags[1].split() if re.match("avx|amx|bf16|asimdhp", flag)] if flags else None
    return Device("cpu", name[1] if name else "", features=relevant)


def _verdict(device: Device, record: Record) -> str:
    name = device.name or "CPU"
    support = {dtype: supports(device, dtype) for dtype in ("fp16", "bf16")}
    if device.kind != "cpu" and not (record.environment and record.environment.gpu_available):
        return f"This torch does not use the {name}."
    if None in support.values():
        if device.kind == "cpu":
            return "The paste names no GPU and no CPU flags, so what half precision is worth there is unknown."
        what = f"The GPU '{name}' is unknown to ampdoctor" if device.name else "The paste does not name its GPU"
        return f"{what}. Run `ampdoctor check` on that machine to measure it."
    fast = " and ".join(dtype for dtype, supported in support.items() if supported) or "neither fp16 nor bf16"
    defects = sum(note.topic == "known-defect" for note in record.notes)
    return (
        f"The {name} has fast arithmetic for {fast}. {defects or 'No'} known "
        f"defect{' applies' if defects < 2 else 's apply'}."
    )
