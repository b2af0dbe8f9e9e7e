"""Examines a half-precision script that stops before its step is found, as many do at their first NaN."""

from dataclasses import replace

from msgspec import structs

from ampdoctor.measure.following import follow
from ampdoctor.measure.timer import Timer
from ampdoctor.measure.variants import variants_for
from ampdoctor.probe import wire
from ampdoctor.process.ended import Ended
from ampdoctor.process.pool import ProcessPool
from ampdoctor.process.precision_errors import meaning_of
from ampdoctor.record.environment import Environment
from ampdoctor.record.numbers import Numbers, Overflow
from ampdoctor.record.replies import saved_as
from ampdoctor.record.script import Phase, Script
from ampdoctor.record.setting import AS_WRITTEN, Setting
from ampdoctor.workflows.examination import Examination

_FP32_STEPS, _FP32_S = 4, 40.0


def examine_early_end(pool: ProcessPool) -> Examination | None:
    """None unless a value overflows and the script goes on in fp32."""
    if not (pool.early_end and _may_be_an_overflow(pool.early_end)) or pool.several_nodes:
        return None
    pool.options.progress("Looking for an overflow in the script's first steps")
    ended = pool.until_it_ends(follows_values=True)
    status = next((each for each in ended.statuses if each.overflow), None) if ended else None
    if ended is None or status is None or status.observed is None:
        return None
    in_fp32 = follow(pool, Setting("fp32"), _FP32_STEPS, _FP32_S, wire.Inspect(), times=0)
    if in_fp32.overflow or in_fp32.ending or not in_fp32.steps:
        return None
    environment = saved_as(status.observed.environment, Environment)
    script = structs.replace(saved_as(status.observed.script, Script), phases=_phases(status))
    device = environment.device
    assert device is not None
    script.on_cpu, script.files = device.kind == "cpu", status.observed.files
    variants = variants_for(script, device, status.observed.unavailable)
    written = replace(variants[AS_WRITTEN], error="the script ended" if ended.is_clean else ended.headline)
    overflow, timer = saved_as(status.overflow, Overflow), Timer(pool, device, script)
    variants = variants.updated([written])
    return Examination(timer, device, environment, script, variants, overflow=overflow, numbers=Numbers())


def _may_be_an_overflow(ended: Ended) -> bool:
    is_explained = ended.hung or ended.is_out_of_memory or meaning_of(ended.reason)
    is_half = any(phase.half for phase in _phases(ended.status))
    return ended.status.framework in ("torch", "jax") and is_half and not is_explained


def _phases(status: wire.Status) -> list[Phase]:
    return saved_as(status.progress.phases, list[Phase])
