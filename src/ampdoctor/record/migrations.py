"""Fills in what a record of an earlier release leaves out. Such a record has no `kind` and no `unsupported`."""

from ampdoctor.record.results import Finding, Kind, Variant

_KINDS: dict[str, Kind] = {"overflow": "numbers", "memory-growth": "memory"}
_UNSUPPORTED = "this device has no TF32"


def fill_in(findings: list[Finding], variants: list[Variant]) -> None:
    for finding in findings:
        finding.kind = _KINDS.get(finding.rule, finding.kind)
    for variant in variants:
        variant.unsupported = variant.unsupported or variant.error == _UNSUPPORTED
