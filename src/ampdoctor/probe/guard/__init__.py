"""Keeps a measured script from changing the user's files or reporting to experiment trackers."""

from __future__ import annotations

from . import files, libraries, trackers
from .overlay import Overlay


def install(own_folder: str, scratch: str) -> None:
    overlay = Overlay(own_folder, scratch)
    files.install(overlay)
    libraries.install(overlay)
    trackers.install(scratch)
