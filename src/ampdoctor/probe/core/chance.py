"""Takes chance out of Python's and NumPy's generators, so that two runs can be compared."""

from __future__ import annotations

import random
import sys
from itertools import count
from typing import Any

from .imports import when_imported
from .patching import Function, Patches


def seed(number: int) -> None:
    random.seed(number)
    when_imported("numpy.random", lambda module: module.seed(number))


def fix_entropy(patches: Patches, overrides_seeds: bool) -> None:
    """Generators without a seed get one. With `overrides_seeds`, so do those seeded from the clock or the like."""
    numbers = count(1)

    def seed_python(seed: Function, generator: random.Random, a: Any = None, *args: Any, **kwargs: Any) -> Any:
        # tempfile makes a generator whenever it first needs one, which a remedy may bring forward.
        is_incidental = sys._getframe(3).f_globals.get("__name__") == "tempfile"
        return seed(generator, a if a is not None or is_incidental else next(numbers), *args, **kwargs)

    def fix_numpy(numpy: Any) -> None:
        draws = count(1)
        patches.set(numpy.bit_generator, "randbits", lambda _: next(draws))
        for name in ("seed", "default_rng") if overrides_seeds else ():
            patches.wrap(numpy, name, lambda seed, *_, **__: seed(next(numbers)))

    patches.wrap(random.Random, "seed", seed_python)
    when_imported("numpy.random", fix_numpy)
    if overrides_seeds:
        patches.wrap(random, "seed", lambda seed, *_, **__: seed(1))
