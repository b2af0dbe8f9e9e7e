"""Reads and writes the TF32 switches.

torch has two APIs for them, and a write through the new one makes reads through the old one raise. So this reads
through the new API, and writes through the one that the script uses.
"""

from __future__ import annotations

from typing import Any

import torch

from ..core.policy import Policy
from . import compat

Flags = tuple[bool, bool]  # matmul, convolution

_backends: Any = torch.backends
_HAS_NEW_API = hasattr(_backends.cudnn, "conv")


def read() -> Flags:
    if _HAS_NEW_API:
        return compat.tf32_flags() or (
            _backends.cuda.matmul.fp32_precision == "tf32",
            _backends.cudnn.conv.fp32_precision == "tf32",
        )
    return _backends.cuda.matmul.allow_tf32, _backends.cudnn.allow_tf32


def is_medium() -> bool:
    try:
        return torch.get_float32_matmul_precision() == "medium"
    except RuntimeError:  # the script has used the new API
        return False


def write(flags: Flags, medium: bool = False) -> None:
    (matmul, convolution), current = flags, read()
    if matmul != current[0]:
        if not _old_api_works(_backends.cuda.matmul):
            _backends.cuda.matmul.fp32_precision = "tf32" if matmul else "ieee"
        elif medium or (_HAS_NEW_API and _backends.mkldnn.matmul.fp32_precision != "none"):
            # The script called this one, and mixing it with allow_tf32 also makes reads raise.
            torch.set_float32_matmul_precision(("medium" if medium else "high") if matmul else "highest")
        else:
            _backends.cuda.matmul.allow_tf32 = matmul
    if convolution != current[1]:
        if _old_api_works(_backends.cudnn):
            _backends.cudnn.allow_tf32 = convolution
        if read()[1] != convolution:
            _backends.cudnn.conv.fp32_precision = _backends.cudnn.rnn.fp32_precision = "tf32" if convolution else "ieee"


def _old_api_works(backend: Any) -> bool:
    try:
        return backend.allow_tf32 is not None
    except RuntimeError:
        return False


class Switch:
    """Holds the flags at a policy's values, and keeps track of what the script itself last chose."""

    def __init__(self) -> None:
        self.scripts = self._written = read()
        self._first: Flags | None = None
        self._was_medium = self._was_unset = False
        self._cpu_before: str | None = None

    def hold(self, policy: Policy) -> None:
        current = read()
        if current != self._written:
            matmul, convolution = (
                new if new != ours else old for new, ours, old in zip(current, self._written, self.scripts)
            )
            self.scripts = (matmul, convolution)
        # Variants keep the first phase's flags, so that a later phase of the script cannot change them midway.
        self._first = self._first or self.scripts
        wanted = self.scripts if policy.compute is None or policy.masters else self._first
        wanted = wanted if policy.tf32 is None else (policy.tf32, policy.tf32)
        if wanted != current:
            self._was_medium = self._was_medium or is_medium()
            self._write(wanted, current)
        self._written = wanted

    def _write(self, wanted: Flags, current: Flags) -> None:
        """Unset differs from off: it follows torch's wider switches, and the compiler's cache tells them apart."""
        if _HAS_NEW_API and not current[0]:
            self._was_unset = _backends.cuda.matmul.fp32_precision == "none"
        write(wanted, self._was_medium)
        if self._was_unset and not wanted[0]:
            _backends.cuda.matmul.fp32_precision = "none"
            write(wanted)  # in case the script has turned a wider switch on since

    def hold_cpu(self, policy: Policy) -> None:
        """After `set_float32_matmul_precision("medium")` a CPU multiplies fp32 matrices in bf16, where it can."""
        if not _HAS_NEW_API:
            return
        matmul = _backends.mkldnn.matmul
        if policy.compute == "fp32" and matmul.fp32_precision == "bf16":
            self._cpu_before, matmul.fp32_precision = "bf16", "ieee"
        elif policy.compute != "fp32" and self._cpu_before:
            self._cpu_before, matmul.fp32_precision = None, self._cpu_before
