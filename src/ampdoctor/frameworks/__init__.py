"""The words and source edits of each framework and trainer. Advice takes every piece of code from here."""

from ampdoctor.frameworks.others import Mxnet, Xla
from ampdoctor.frameworks.torch import Torch
from ampdoctor.frameworks.trainers import Accelerate, Fabric, Lightning, Transformers
from ampdoctor.frameworks.words import Words
from ampdoctor.record.script import Script

_TRAINERS = {"lightning": Lightning, "fabric": Fabric, "transformers": Transformers, "accelerate": Accelerate}
_FRAMEWORKS: dict[str | None, type[Words]] = {"xla": Xla, "mxnet": Mxnet}


def words_for(framework: str | None, script: Script | None = None) -> Words:
    """A profile that names no framework is taken for PyTorch's."""
    trainer = _TRAINERS.get(script.framework or "") if script else None
    return (trainer or _FRAMEWORKS.get(framework, Torch))(script)
