"""How far a script whose memory grows with every step may run before it has to be started again."""

from ampdoctor.record.setting import Setting

_SMALLEST_GROWTH_MB = 1.0
_FEWEST_STEPS = 12
# Steady growth is the same in two blocks running; shapes that vary make it jump about.
_STEADY_SHARE = 0.8


class Leaks:
    def __init__(self, limit_mb: float) -> None:
        self._limit_mb = limit_mb
        self._reach: int | None = None
        self._last_growth: dict[str, float] = {}  # by the key of a setting
        self._cures: set[frozenset[str]] = set()  # remedies under which the memory stayed level

    def note(self, setting: Setting, growth_mb: float, in_use_mb: float, step: int) -> bool:
        """Takes in a block that ended at this step. True when the setting leaks."""
        before, self._last_growth[setting.key] = self._last_growth.get(setting.key), growth_mb
        if before is None:
            return False
        steady = min(before, growth_mb)
        if steady > _SMALLEST_GROWTH_MB and steady > _STEADY_SHARE * growth_mb:
            reach = max(_FEWEST_STEPS, step + max(1, int((self._limit_mb - in_use_mb) / steady)))
            self._reach = min(self._reach or reach, reach)
            self._cures = {cure for cure in self._cures if not cure <= _remedies(setting)}
            return True
        if self._reach is not None and max(before, growth_mb) <= _SMALLEST_GROWTH_MB and setting.remedies:
            self._cures.add(_remedies(setting))
        return False

    def reach(self, setting: Setting) -> int | None:
        """The steps that one launch can take under this setting. None for no limit."""
        return None if any(cure <= _remedies(setting) for cure in self._cures) else self._reach


def _remedies(setting: Setting) -> frozenset[str]:
    return frozenset(use.name for use in setting.remedies)
