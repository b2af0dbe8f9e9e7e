"""What the tables say about a machine, with nothing measured."""

from collections.abc import Iterable

from ampdoctor.hardware.defects import matching_defects
from ampdoctor.hardware.devices import supports
from ampdoctor.record.environment import Environment
from ampdoctor.record.profile import Device
from ampdoctor.record.results import Finding, Note
from ampdoctor.rules.speed import no_hardware_support


def unsupported_dtypes(device: Device, dtypes: Iterable[str]) -> list[Finding]:
    lacking = [dtype for dtype in dtypes if supports(device, dtype) is False]
    if not lacking:
        return []
    better = next((dtype for dtype in ("bf16", "fp16") if supports(device, dtype)), "fp32")
    summary = (
        f"This {device.name or 'CPU'} has no fast {' or '.join(lacking)} arithmetic, so that is emulated and slow."
    )
    return [no_hardware_support.RULE.finding(summary, f"Use {better} on this machine.")]


def defect_notes(environment: Environment) -> list[Note]:
    return [Note("known-defect", defect.text) for defect in matching_defects(environment, environment.device)]
