"""Which of the six variants need measuring, and the record's entry for each."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace

from msgspec import structs

from ampdoctor.changes import describe
from ampdoctor.hardware.devices import supports
from ampdoctor.measure import stats
from ampdoctor.measure.timings import Timing
from ampdoctor.record.memory import MemoryUse
from ampdoctor.record.profile import HALF, HEAVY, Device, Profile
from ampdoctor.record.results import Variant
from ampdoctor.record.script import Script
from ampdoctor.record.setting import AS_WRITTEN, RemedyUse, Setting

NAMES = (AS_WRITTEN, "fp32", "ieee", "tf32", "fp16", "bf16")
_APEX_LEVELS = ("O1", "O2")
_NOT_SWITCHED = "could not be switched: its operators ran in"
# The shares of the step, and of the heavy operators' time, that may stay in another dtype than a variant's own.
_MOST_KEPT, _MOST_HALF_IN_FP32 = 1 / 3, 0.2


@dataclass(frozen=True)
class Variants:
    """Variants that run the same way share one timing, which has the name of one of them."""

    timings: Mapping[str, Timing]
    profiles: Mapping[str, Profile] = field(default_factory=dict)  # by the name of a timing
    unsupported: frozenset[str] = frozenset()
    memory: Mapping[str, MemoryUse] = field(default_factory=dict)  # by the name of a timing

    def __getitem__(self, name: str) -> Timing:
        return self.timings[name]

    def distinct(self, *first: str, only: bool = False) -> list[Timing]:
        return list(dict.fromkeys(self[name] for name in (first if only else (*first, *self.timings))))

    def is_unswitched(self, name: str) -> bool:
        """Whether its profile shows operators that ran in another dtype."""
        return (_failure(self[name], self.profiles.get(self[name].name)) or "").startswith(_NOT_SWITCHED)

    def updated(self, timings: Iterable[Timing]) -> "Variants":
        by_name = {timing.name: timing for timing in timings}
        return replace(self, timings={name: by_name.get(each.name, each) for name, each in self.timings.items()})

    def written_as(self, name: str) -> "Variants":
        """With the script as written standing for the variant of this name."""
        marked = self.updated(replace(each, is_as_written=each is self[name]) for each in self.distinct())
        return replace(marked, timings={**marked.timings, AS_WRITTEN: marked[name]})

    def with_fixed_half(self, dtype: str) -> "Variants":
        """For a script that passed for fp32, and whose operators then ran in `dtype`."""
        written = self[AS_WRITTEN]
        timings = {
            name: Timing(name, Setting(name), error=f"{_NOT_SWITCHED} {dtype}") if each is written else each
            for name, each in self.timings.items()
        }
        profiles = {AS_WRITTEN if name == written.name else name: each for name, each in self.profiles.items()}
        return replace(self, timings=timings | {AS_WRITTEN: replace(written, name=AS_WRITTEN)}, profiles=profiles)

    def for_record(self, on_cpu: bool) -> list[Variant]:
        fp32 = self["fp32"]
        errors = {each: _failure(each, self.profiles.get(each.name)) for each in self.distinct()}
        variants = []
        for name, timing in self.timings.items():
            profile, blocks, memory = self.profiles.get(timing.name), timing.blocks, self.memory.get(timing.name)
            if errors[timing] is not None:
                variants.append(Variant(name, error=errors[timing], unsupported=name in self.unsupported))
                continue
            peak_mb = max(block.peak_memory_mb for block in blocks) or None
            if on_cpu and self.memory:  # the whole process's memory cannot stand beside that of tensors
                peak_mb = memory.peak_mb if memory else None
            variant = Variant(
                name,
                timing.step_ms,
                stats.interval_ms(blocks) or (timing.step_ms, timing.step_ms),
                peak_mb,
                versus_fp32=None if timing is fp32 or errors[fp32] else stats.compare(fp32.blocks, blocks),
                ran_in=profile.main_dtype() if profile else None,
                finite=timing.finite,
                new_shapes=timing.new_shapes,
            )
            if name != timing.name:
                variants.append(structs.replace(variant, same_as=timing.name))
            else:
                own = structs.replace(
                    variant, warm_up_ms=timing.warm_up_ms, blocks=list(blocks), profile=profile, memory=memory
                )
                variants.append(own)
        return variants


def variants_for(script: Script, device: Device, unavailable: Mapping[str, str]) -> Variants:
    timings = {name: Timing(name, Setting(name)) for name in NAMES}
    own = equal_variant(script) or AS_WRITTEN
    timings |= {name: replace(timings[name], error=reason) for name, reason in unavailable.items() if name != own}
    if script.opt_level:
        others = (level for level in _APEX_LEVELS if level != script.opt_level)
        settings = (Setting(remedies=[RemedyUse("apex-level", {"level": level})]) for level in others)
        timings |= {describe(setting): Timing(describe(setting), setting) for setting in settings}
    flags = script.phases[0].tf32 if script.phases else (False, False)
    lacks_tf32 = device.kind == "mps" or supports(device, "tf32") is False
    if lacks_tf32:
        timings |= {"tf32": replace(timings["tf32"], error="this device has no TF32"), "ieee": timings["fp32"]}
    elif len(set(flags)) == 1:
        timings["tf32" if flags[0] else "ieee"] = timings["fp32"]
    return Variants(timings, unsupported=frozenset({"tf32"} if lacks_tf32 else ())).written_as(own)


def equal_variant(script: Script) -> str | None:
    """The variant that runs exactly as the script does, if there is one."""
    if len(script.phases) > 1:
        return script.half or "fp32"
    styles = {model for phase in script.phases for model in phase.models}
    asked = {dtype for _, dtype, _ in script.autocast}
    if script.apex or len(styles) != 1:
        return None
    weights, around, inside = styles.pop()
    if weights in HALF:
        return weights if asked | {inside or weights} == {weights} and not script.scaler else None
    if weights != "fp32" or inside or asked != ({around} if around else set()):
        return None
    needs_scaler = around == "fp16" and (script.trains or bool(script.optimizers))
    return around or "fp32" if script.scaler == needs_scaler else None


def kept_dtype(timing: Timing, profile: Profile) -> str | None:
    """In training, the code after a model with cast weights keeps the script's dtype, and may be much of the step."""
    if timing.is_as_written or timing.setting.precision == AS_WRITTEN or profile.time_in("rnn"):
        return None
    for dtype in (dtype for dtype in HALF if dtype != timing.name):
        kept_ms = sum(op.ms for op in profile.operators if op.dtype == dtype and op.kind not in (*HEAVY, "cast"))
        if kept_ms > _MOST_KEPT * profile.step_ms:
            return dtype
    return None


def _failure(timing: Timing, profile: Profile | None) -> str | None:
    """A variant whose operators ran in another dtype than its name says must not be reported under that name."""
    if not timing.blocks or (timing.error and not timing.is_as_written):
        return timing.error or "not measured"
    times = profile.heavy_time_by_dtype() if profile else {}
    if timing.is_as_written or timing.setting.precision == AS_WRITTEN or profile is None:
        return None
    if dtype := kept_dtype(timing, profile):
        return f"{_NOT_SWITCHED} {dtype}"
    if not sum(times.values()):
        return None
    dtype = _dtype_that_stayed(timing, times, profile.time_in("rnn") > 0)
    return f"{_NOT_SWITCHED} {dtype}" if dtype else None


def _dtype_that_stayed(timing: Timing, times: dict[str, float], is_recurrent: bool) -> str | None:
    """`times` are the heavy operators', by dtype."""
    in_half = {dtype: ms for dtype, ms in times.items() if dtype in HALF and ms}
    if timing.name not in HALF:
        if sum(in_half.values()) >= _MOST_HALF_IN_FP32 * sum(times.values()):
            return max(in_half, key=in_half.__getitem__)
    elif is_recurrent and in_half:
        return None  # cuDNN's recurrent layers run in fp16 under either autocast, which `ran_in` shows
    elif timing.name not in times:
        return max(times, key=times.__getitem__)
    # Its overflow would say nothing about its own precision.
    return "fp16" if not timing.finite and timing.name != "fp16" and "fp16" in in_half else None
