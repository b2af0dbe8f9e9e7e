from __future__ import annotations

import mxnet

_waitall = mxnet.nd.waitall


def before_step() -> None:
    _waitall()
