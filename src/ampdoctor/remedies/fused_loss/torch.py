from ...probe.torch.remedy import Remedy
from ..spec import NoOptions


class Implementation(Remedy[NoOptions]):
    joins_loss, acts_on_calls = True, False
