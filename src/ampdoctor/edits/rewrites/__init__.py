"""Source edits that cure a finding. Each knows some forms of code, and a twin run then checks what it made."""

from collections.abc import Callable

from ampdoctor.edits.rewrites import (
    apex,
    attention,
    conditions,
    keywords,
    layers,
    numbers,
    optimizer_groups,
    scalar_reads,
)
from ampdoctor.record.results import Rewrite
from ampdoctor.record.setting import SourceEdit

# Each raises NoEdit where it does not know the code.
REWRITES: dict[str, Callable[[Rewrite], SourceEdit]] = {
    "fused-attention": attention.fuse,
    "later-reads": scalar_reads.defer,
    "no-conditions": conditions.remove,
    "non-blocking-copies": keywords.copy_without_blocking,
    "half-adapters": keywords.keep_adapters_in_half,
    "padded-linear": layers.pad_linear,
    "convolution-as-linear": layers.convolve_as_linear,
    "half-norms": layers.keep_norms_in_half,
    "merged-groups": optimizer_groups.merge,
    "fp32-lines": numbers.keep_lines_in_fp32,
    "native-amp": apex.to_native,
    "scale-the-loss": numbers.scale_the_loss,
    "step-through-scaler": numbers.step_through_scaler,
    "unscale-first": numbers.unscale_first,
}
