"""CUDA graphs inside a live loop: which calls can be replayed, how, and for how long a recording holds."""


class Refused(Exception):
    """This call cannot be recorded safely. Nothing has been changed."""
