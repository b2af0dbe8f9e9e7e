from __future__ import annotations

from dataclasses import dataclass

from ..spec import Fidelity, Scope, SetKeywords, Spec, Workload

# On either side of DDP's 25 MB: larger buckets need fewer messages, and smaller ones begin earlier.
_LARGER_MB, _SMALLER_MB = 100, 5


@dataclass(frozen=True)
class Options:
    megabytes: int = _LARGER_MB


def _suggest(workload: Workload) -> Options | None:
    if not workload.waits_for_gradients:
        return None
    return Options(_LARGER_MB if workload.gradients_mb > _LARGER_MB else _SMALLER_MB)


SPEC = Spec(
    title="DDP's bucket size",
    does="Sets `bucket_cap_mb`, the size of the buckets in which DDP exchanges gradients.",
    applies="Ranks wait for that exchange.",
    numbers="The ranks' gradients may be added in another order.",
    steps_aside="Where the script sets the size. `tune` does not try it where the script has a communication hook.",
    options=Options,
    scope=Scope.STEP,
    fidelity=Fidelity.ROUNDS,
    suggest=_suggest,
    promise=lambda workload: 0.2 * workload.communication_share,
    edit=lambda options, _: [SetKeywords("DistributedDataParallel", {"bucket_cap_mb": str(options.megabytes)})],
    own_process=True,
)
