"""What `probe.start` calls once the script has imported Keras."""

from __future__ import annotations

from functools import cache

import keras

from .. import wire
from ..core.adapter import Surroundings
from ..core.library import Library
from ..core.notices import suits, tell

_IS_COVERED = int(keras.__version__.partition(".")[0]) >= 3


def attach_library(measuring: wire.Measuring, surroundings: Surroundings) -> Library | None:
    if not _IS_COVERED:
        return None
    from .library import Keras

    return Keras(measuring, surroundings)


def apply_recipe(recipe: wire.RecipePlan) -> None:
    if not _IS_COVERED:
        tell("the recipe is for Keras 3, and this is Keras 2. Running the script as written.")
        return
    from .policies import Policies, backend_devices

    # Not before the first layer is made, since asking for a device starts the backend, which may yet be configured.
    Policies(recipe.setting, cache(lambda: suits(recipe, backend_devices().describe_default())))
