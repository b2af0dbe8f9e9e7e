"""Switches experiment trackers and Hub pushes off, also where the script asks for them in its own arguments."""

from __future__ import annotations

import os
from functools import partial
from typing import Any

from ..imports import when_imported
from ..patching import Function, Patches
from . import hub

_SWITCHES = {
    "WANDB_MODE": "disabled",
    "WANDB_ERROR_REPORTING": "false",
    "SWANLAB_MODE": "disabled",
    "COMET_START_ONLINE": "0",
    "COMET_AUTO_LOG_DISABLE": "1",
    "NEPTUNE_MODE": "debug",
    "CLEARML_OFFLINE_MODE": "1",
    "MLFLOW_ALLOW_FILE_STORE": "true",
    "MLFLOW_DISABLE_TELEMETRY": "true",
}
# Module, class or "", function, and the arguments that beat both the script's and the variables.
_FORCED: list[tuple[str, str, str, dict[str, Any]]] = [
    ("wandb", "", "init", {"mode": "disabled"}),
    ("swanlab", "", "init", {"mode": "disabled"}),
    ("neptune", "Run", "__init__", {"mode": "debug"}),
    ("neptune_scale", "Run", "__init__", {"mode": "disabled"}),
    ("comet_ml", "", "start", {"online": False}),
]


def install(folder: str) -> None:
    """MLflow has no off switch, so it writes into `folder`."""
    local = "file://" + os.path.join(folder, "mlruns")
    os.environ.update(_SWITCHES, MLFLOW_TRACKING_URI=local)

    hub.install()

    def get_store(original: Function, registry: Any, *_: Any, **__: Any) -> Any:
        return original(registry, local)

    for module, owner, function, forced in _FORCED:
        when_imported(module, partial(_force, owner, function, forced))
    # Every client gets its store here, whichever address the script has given it.
    for module, name in (
        ("_tracking_service", "TrackingStoreRegistry"),
        ("_model_registry", "ModelRegistryStoreRegistry"),
    ):
        when_imported(f"mlflow.tracking.{module}.registry", partial(_wrap, name, "get_store", get_store))


def _force(owner: str, function: str, forced: dict[str, Any], module: Any) -> None:
    _wrap(owner, function, lambda original, *args, **kwargs: original(*args, **{**kwargs, **forced}), module)


def _wrap(owner: str, function: str, around: Function, module: Any) -> None:
    Patches().wrap(getattr(module, owner, None) if owner else module, function, around)
