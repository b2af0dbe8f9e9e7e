"""Frameworks whose profiles are read."""

from ampdoctor.frameworks.words import Words


class Xla(Words):
    """JAX, and TensorFlow."""

    profile_lacks = "shapes or source lines"

    def launch_less(self) -> str:
        return "Compile the whole step with XLA, or use a larger batch."


class Mxnet(Words):
    has_kernels = False
    profile_lacks = "kernels, shapes, dtypes or steps"
