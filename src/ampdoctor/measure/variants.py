"""Which of the six variants need measuring, and the record's entry for each."""

from msgspec.structs import replace

from ampdoctor.hardware import supports
from ampdoctor.measure import stats
from ampdoctor.measure.arms import Arm
from ampdoctor.record.profile import HALF, HEAVY, Device, Profile
from ampdoctor.record.results import Variant
from ampdoctor.record.script import Script
from ampdoctor.record.setting import AS_WRITTEN, Setting

NAMES = (AS_WRITTEN, "fp32", "ieee", "tf32", "fp16", "bf16")
_NOT_SWITCHED = "could not be switched: its operators ran in"
_MOST_KEPT = 1 / 3


def arms_for(script: Script, device: Device) -> dict[str, Arm]:
    """Variants that run the same way share one arm."""
    arms = {name: Arm(name, Setting(name)) for name in NAMES}
    flags = script.phases[0].tf32 if script.phases else (False, False)
    if device.kind == "mps" or supports(device, "tf32") is False:
        arms["tf32"].error = "this device has no TF32"
        arms["ieee"] = arms["fp32"]
    elif len(set(flags)) == 1:
        arms["tf32" if flags[0] else "ieee"] = arms["fp32"]
    arms[AS_WRITTEN] = arms[written_as(script) or AS_WRITTEN]
    arms[AS_WRITTEN].is_as_written = True
    return arms


def written_as(script: Script) -> str | None:
    """The variant that runs exactly as the script does, if there is one."""
    if len(script.phases) > 1:
        return script.half or "fp32"
    styles = {model for phase in script.phases for model in phase.models}
    asked = {dtype for _, dtype, _ in script.autocast}
    if script.apex or len(styles) != 1:
        return None
    weights, around, inside = styles.pop()
    if weights in HALF:
        return weights if asked <= {weights} and not script.scaler else None
    if weights != "fp32" or inside or asked != ({around} if around else set()):
        return None
    needs_scaler = around == "fp16" and bool(script.optimizers)
    return around or "fp32" if script.scaler == needs_scaler else None


def separate_as_written(arms: dict[str, Arm], dtype: str) -> None:
    """For a script that passed for fp32, and whose operators then ran in `dtype`."""
    written = arms[AS_WRITTEN]
    written.name = AS_WRITTEN
    for name in [name for name, arm in arms.items() if arm is written and name != AS_WRITTEN]:
        arms[name] = Arm(name, Setting(name), error=f"{_NOT_SWITCHED} {dtype}")


def variants_of(arms: dict[str, Arm], profiles: dict[Arm, Profile]) -> list[Variant]:
    fp32 = arms["fp32"]
    errors = {arm: _failure(arm, profiles.get(arm)) for arm in arms.values()}
    variants = []
    for name, arm in arms.items():
        profile = profiles.get(arm)
        if errors[arm] is not None:
            variants.append(Variant(name, error=errors[arm]))
            continue
        step_ms = stats.mean_ms(arm.blocks)
        variant = Variant(
            name,
            step_ms,
            stats.interval_ms(arm.blocks) or (step_ms, step_ms),
            max(block.peak_memory_mb for block in arm.blocks),
            versus_fp32=stats.compare(fp32.blocks, arm.blocks) if arm is not fp32 and errors[fp32] is None else None,
            ran_in=profile.main_dtype() if profile else None,
            finite=arm.finite,
        )
        if name != arm.name:
            variants.append(replace(variant, same_as=arm.name))
        else:
            variants.append(replace(variant, warm_up_ms=arm.warm_up_ms, blocks=arm.blocks, profile=profile))
    return variants


def _failure(arm: Arm, profile: Profile | None) -> str | None:
    """A variant whose operators ran in another dtype than its name says must not be reported under that name."""
    if not arm.blocks or (arm.error and not arm.is_as_written):
        return arm.error or "not measured"
    times = profile.heavy_time_by_dtype() if profile else {}
    if arm.is_as_written or arm.name == AS_WRITTEN or profile is None:
        return None
    # In training, the code after a model with cast weights keeps the script's dtype.
    for dtype in (dtype for dtype in HALF if dtype != arm.name):
        kept_ms = sum(op.ms for op in profile.operators if op.dtype == dtype and op.kind not in (*HEAVY, "cast"))
        if kept_ms > _MOST_KEPT * profile.step_ms and not profile.time_in("rnn"):
            return f"{_NOT_SWITCHED} {dtype}"
    if not sum(times.values()):
        return None
    half_share = sum(times.get(dtype, 0.0) for dtype in HALF) / sum(times.values())
    if arm.name in HALF:
        # cuDNN's recurrent layers run in fp16 under either autocast, which `ran_in` shows.
        applied = arm.name in times or (half_share > 0 and profile.time_in("rnn") > 0)
    else:
        applied = half_share < 0.2
    return None if applied else f"{_NOT_SWITCHED} {max(times, key=times.__getitem__)}"
