"""How a launch came to its end."""

import signal
from dataclasses import dataclass, field

from ampdoctor.probe import wire

_LONGEST_HEADLINE = 300
# The last two come from C++ and from cuBLAS or cuDNN, where tensors have left nothing for an operator's own needs.
_OUT_OF_MEMORY = ("out of memory", "can't allocate memory", "oom when allocating", "bad_alloc", "status_alloc_failed")


@dataclass
class Ended(Exception):
    """The script stopped answering. `code` is None when it is still running."""

    code: int | None
    error: str | None = None
    hung: bool = False
    statuses: list[wire.Status] = field(default_factory=list)  # one for each Python process, busiest first
    output: str = ""
    causes: str = ""  # the errors behind `error`, a line each
    was_busy: bool = False  # as it hung
    is_in_pause: bool = False  # a validation or the like, too long to wait for, which counts as the script's end

    @property
    def status(self) -> wire.Status:
        return self.statuses[0] if self.statuses else wire.Status()

    @property
    def is_clean(self) -> bool:
        return self.code == 0 and self.error is None

    @property
    def reason(self) -> str:
        if self.error:
            return self.error
        if self.hung:
            return "it hung"
        if self.code is not None and (self.code < 0 or 128 < self.code < 128 + signal.NSIG):
            number = -self.code if self.code < 0 else self.code - 128
            hint = ", which the system does when memory runs out" if number == signal.SIGKILL else ""
            return f"it was killed by signal {int(number)}{hint}"
        return f"it exited with code {self.code}"

    @property
    def headline(self) -> str:
        lines = self.reason.strip().splitlines()
        # MXNet's errors begin with a traceback of their own.
        return lines[-1 if lines[0].endswith("(most recent call last):") else 0][:_LONGEST_HEADLINE]

    @property
    def is_out_of_memory(self) -> bool:
        return any(words in self.reason.lower() for words in _OUT_OF_MEMORY)
