"""One way to run the script: a precision, and some remedies, environment variables and source edits."""

from typing import Any, Literal

from msgspec import Struct
from msgspec.structs import replace

AS_WRITTEN = "as-written"
Precision = Literal["as-written", "fp32", "ieee", "tf32", "fp16", "bf16"]


class RemedyUse(Struct, omit_defaults=True, frozen=True):
    name: str
    options: dict[str, Any] = {}


class Hunk(Struct, frozen=True):
    """Lines of one of the user's files, from `line` on, and what takes their place."""

    file: str
    line: int
    old: list[str]
    new: list[str]


class SourceEdit(Struct, frozen=True):
    summary: str
    hunks: list[Hunk]
    # Against the script as written: bit for bit, exact in real arithmetic, or in another precision.
    numbers: Literal["same", "rounded", "precision"] = "rounded"
    by_hand: str | None = None  # what to do instead, where the edit overrides one of the script's options


class Change(Struct, omit_defaults=True, frozen=True):
    """What to alter in a setting. A variable set to None is removed."""

    precision: str | None = None
    remedies: list[RemedyUse] = []
    env: dict[str, str | None] = {}
    edits: list[SourceEdit] = []
    args: list[str] = []


class Setting(Struct, frozen=True):
    precision: str = AS_WRITTEN
    remedies: list[RemedyUse] = []
    env: dict[str, str | None] = {}
    in_recipe: bool = False  # it must be safe for a real job, and not only for timing
    edits: list[SourceEdit] = []  # it runs on copies of the files with these made
    args: list[str] = []  # added to the command

    def changed(self, change: Change) -> "Setting":
        names = {remedy.name for remedy in change.remedies}
        remedies = [remedy for remedy in self.remedies if remedy.name not in names] + change.remedies
        edits = [edit for edit in self.edits if edit not in change.edits] + change.edits
        precision = change.precision or self.precision
        return replace(
            self,
            precision=precision,
            remedies=remedies,
            env=self.env | change.env,
            edits=edits,
            args=self.args + change.args,
        )

    @property
    def key(self) -> str:
        remedies = sorted((remedy.name, sorted(remedy.options.items())) for remedy in self.remedies)
        return repr(
            (
                self.precision,
                remedies,
                sorted(self.env.items()),
                self.in_recipe,
                sorted(map(repr, self.edits)),
                self.args,
            )
        )


def use(name: str, **options: Any) -> Change:
    return Change(remedies=[RemedyUse(name, options)])
