"""Replays a step's launches with a faster host, with and without its synchronisations.

The profiler slows the host, and a slow host hides synchronisations: it arrives at each when the device has long
finished. The replay shows what they cost at the host's real pace.
"""

import numpy as np

from ampdoctor.record.profile import Pace
from ampdoctor.traces.timeline import Floats

# The host's time, as a share of what it took under the profiler.
HOST_SHARES = (0.0, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.8, 1.0)
# PyTorch's profiler, recording shapes, about doubles the host's time.
USUAL_HOST_SHARE = 0.5


def stretches(launches: Floats, durations: Floats, syncs: Floats, length: float, share: float) -> tuple[Floats, Floats]:
    """For the stretch after each synchronisation: how long it lasts, and the device's work in it.

    `launches` and `syncs` are on a host clock that runs from 0 to `length`. The loop is taken to repeat, so the
    stretch after the last synchronisation goes on with the launches before the first.
    """
    launches = np.where(launches <= syncs[0], launches + length, launches)
    order = np.argsort(launches, kind="stable")
    launches, durations = launches[order], durations[order]
    stretch = np.clip(np.searchsorted(syncs, launches, side="left") - 1, 0, len(syncs) - 1)
    work = np.bincount(stretch, durations, len(syncs)).astype(float)
    from_here_on = np.cumsum(work)[stretch] - np.cumsum(durations) + durations
    lasts = share * np.diff(syncs, append=syncs[0] + length)
    np.maximum.at(lasts, stretch, share * (launches - syncs[stretch]) + from_here_on)
    return lasts, work


def paces(launches: Floats, durations: Floats, syncs: Floats, length: float) -> list[Pace]:
    """In the units of the arguments."""
    found = []
    for share in HOST_SHARES:
        free = max(share * length, float(durations.sum()))
        held = float(stretches(launches, durations, syncs, length, share)[0].sum()) if len(syncs) else free
        found.append(Pace(share, max(held, free), free))
    return found


def at_share(curve: list[Pace], share: float) -> Pace:
    shares = [pace.host_share for pace in curve]
    held = np.interp(share, shares, [pace.step_ms for pace in curve])
    return Pace(share, float(held), float(np.interp(share, shares, [pace.unsynced_ms for pace in curve])))


def at_step(curve: list[Pace], step_ms: float) -> Pace:
    """The pace at which the replay takes as long as the step really does."""
    return at_share(
        curve, float(np.interp(step_ms, [pace.step_ms for pace in curve], [pace.host_share for pace in curve]))
    )
