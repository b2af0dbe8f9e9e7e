from pathlib import Path
from typing import Annotated

import typer

from ampdoctor.cli.targets import Python, TargetCommand, single
from ampdoctor.errors import BadInput


class RecipeCommand(TargetCommand):
    own_arguments = 1


def apply(
    context: typer.Context,
    recipe: Annotated[Path, typer.Argument(help="A recipe from `ampdoctor tune`.")],
    python: Python = None,
) -> None:
    """Run the real job with a recipe. Nothing is measured, and its files are not guarded."""
    from ampdoctor.process.attaching import warn_unless_attached
    from ampdoctor.process.real_job import become
    from ampdoctor.process.target import target_of
    from ampdoctor.tuning.recipe import read_recipe

    loaded = read_recipe(recipe)
    target = target_of(context.obj, single(python))
    if target.sources:
        raise BadInput(f"apply runs scripts. In a notebook, call ampdoctor.apply({str(recipe)!r}) in the first cell.")
    loaded.warn_of_left_out()
    plan = loaded.for_probe(warn_unless_attached("apply") if target.is_wrapped else None)
    become(target, plan, loaded.setting().env)
