"""Switches experiment trackers off, also where the script asks for them in its own arguments."""

from __future__ import annotations

import os
from typing import Any

from ..imports import when_imported
from ..patching import Function, Patches

_SWITCHES = {
    "WANDB_MODE": "disabled",
    "SWANLAB_MODE": "disabled",
    "COMET_START_ONLINE": "0",
    "COMET_DISABLE_AUTO_LOGGING": "1",
    "NEPTUNE_MODE": "debug",
    "CLEARML_OFFLINE_MODE": "1",
}


def install(scratch: str) -> None:
    local_mlflow = "file://" + os.path.join(scratch, "mlruns")
    os.environ.update(_SWITCHES, MLFLOW_TRACKING_URI=local_mlflow, MLFLOW_ALLOW_FILE_STORE="true")

    def disable_wandb(init: Function, *args: Any, **kwargs: Any) -> Any:
        return init(*args, **{**kwargs, "mode": "disabled"})

    def keep_mlflow_local(set_uri: Function, *_: Any, **__: Any) -> Any:
        return set_uri(local_mlflow)

    when_imported("wandb", lambda wandb: Patches().wrap(wandb, "init", disable_wandb))
    when_imported("mlflow", lambda mlflow: Patches().wrap(mlflow, "set_tracking_uri", keep_mlflow_local))
