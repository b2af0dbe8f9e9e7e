"""Starts the real job, with the probe and no sandbox."""

import os
from collections.abc import Mapping
from typing import NoReturn

from ampdoctor.errors import BadInput
from ampdoctor.probe import codec, wire
from ampdoctor.process.target import Target


def become(target: Target, plan: wire.RecipePlan | wire.WatchPlan, env: Mapping[str, str | None]) -> NoReturn:
    """The job takes this process's place, and so has its terminal, signals and exit code."""
    try:
        os.execve(target.command[0], target.command, target.environment(codec.encode(plan).decode().strip(), env))
    except (OSError, ValueError) as error:
        what = "the command, and the recipe's [env]" if env else "the command"
        raise BadInput(f"Cannot start {target.command[0]}: {error}. Check {what}.") from error
