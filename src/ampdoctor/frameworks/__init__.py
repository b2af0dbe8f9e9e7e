"""The words and source edits of each framework and trainer. Advice takes every piece of code from here."""

from ampdoctor.frameworks.jax import Jax
from ampdoctor.frameworks.keras import Keras
from ampdoctor.frameworks.others import Mxnet, Tensorflow, Xla
from ampdoctor.frameworks.torch import Torch
from ampdoctor.frameworks.trainers import Accelerate, Fabric, Lightning, Transformers
from ampdoctor.frameworks.words import Words
from ampdoctor.record.script import Script

_WORDS: dict[str | None, type[Words]] = {
    "lightning": Lightning,
    "fabric": Fabric,
    "transformers": Transformers,
    "accelerate": Accelerate,
    "jax": Jax,
    "keras": Keras,
    "tensorflow": Tensorflow,
    "xla": Xla,
    "mxnet": Mxnet,
}


def words_for(framework: str | None, script: Script | None = None) -> Words:
    """A profile that names no framework is taken for PyTorch's."""
    return _WORDS.get((script and script.framework) or framework, Torch)(script)
