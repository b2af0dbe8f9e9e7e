"""Shortens the script's start-up, which is repeated many times. Imports spend a third of it collecting no garbage."""

import gc

_USUAL = gc.get_threshold()
_RARELY = (100_000, *_USUAL[1:])


def hurry() -> None:
    gc.set_threshold(*_RARELY)


def finish() -> None:
    """Steps must be timed with the collector as the script has it."""
    if gc.get_threshold() == _RARELY:
        gc.set_threshold(*_USUAL)
        gc.collect()
