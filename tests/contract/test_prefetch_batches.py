"""A batch reaches the GPU ahead of time, and holds whatever the script has made of it."""

import copy
import pickle
import time

import pytest
import torch
from conftest import recent
from in_process import DEVICES
from recipes import twins
from torch.utils.data import DataLoader, dataloader

from ampdoctor.probe.torch import compat
from ampdoctor.remedies.prefetch_batches import torch as prefetching

pytestmark = [recent, pytest.mark.parametrize("device", DEVICES)]
PREFETCH = ["prefetch-batches"]


class PretendUpload:
    def __init__(self, tensor, device):
        self.device, self._copy = device, tensor.clone()

    def result(self, blocks):
        return self._copy


@pytest.fixture
def waits(monkeypatch, device):
    """For each copy that the script got, the number of batches that it had fetched since the copy began."""
    found, fetched = [], []
    monkeypatch.setattr(prefetching, "SMALLEST_BYTES", 64)
    if device == "cpu":
        monkeypatch.setattr(prefetching, "gpu_named", lambda _, args, __: "cpu" if args[:1] == ("cpu",) else None)
        # As on a GPU, a thread then passes the batches on through a queue.
        monkeypatch.setattr(torch.accelerator, "is_available", lambda: True)
        monkeypatch.setattr(torch.accelerator, "current_device_index", lambda: 0)
        monkeypatch.setattr(torch.accelerator, "set_device_index", lambda _: None)
        monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor, *_: tensor.clone())

    class Counted(PretendUpload if device == "cpu" else prefetching.Upload):
        def __init__(self, *args):
            super().__init__(*args)
            self.began = len(fetched)

        def result(self, blocks):
            found.append(len(fetched) - self.began)
            return super().result(blocks)

    def fetch(iterator, real=dataloader._BaseDataLoaderIter.__next__):
        fetched.append(1)
        batch = real(iterator)
        while compat.has_workers(iterator) and iterator._num_yielded < 5 and compat.ready_batches(iterator) == 0:
            time.sleep(0.005)
        return batch

    monkeypatch.setattr(prefetching, "Upload", Counted)
    monkeypatch.setattr(dataloader._BaseDataLoaderIter, "__next__", fetch)
    return found


def batches(workers=1, pins=True):
    return DataLoader([{"x": torch.randn(8), "y": 1} for _ in range(20)], 4, num_workers=workers, pin_memory=pins)


@pytest.mark.parametrize(
    ("options", "remedies", "expected"),
    [
        ({}, PREFETCH, [0, 0, 1, 1, 1]),
        ({"pins": False}, PREFETCH, [0] * 5),
        ({"workers": 0}, PREFETCH, []),
        ({"workers": 0}, {"prefetch-batches": {}, "loader-workers": {"workers": 1}}, [0, 0, 1, 1, 1]),
    ],
)
def test_a_pinned_batch_is_copied_a_step_ahead(waits, device, options, remedies, expected):
    def job():
        return [
            (len(each["x"]), each["x"].shape, each["x"].to(device, torch.float16), each["y"].to(device))
            for each in batches(**options)
        ]

    torch.testing.assert_close(*twins(job, remedies=remedies, device=device)[:2], rtol=0, atol=0)
    assert waits == expected


FIRST_USES = {
    "a write": lambda x: x.mul_(2),
    "a write through data": lambda x: x.data.mul_(2),
    "a write through NumPy": lambda x: x.numpy().fill(3),
    "an assignment": lambda x: x.__setitem__(0, 1.0),
    "a result written into it": lambda x: torch.ones(4, 8, out=x),
    "a pickle": lambda x: x.add_(type(pickle.loads(pickle.dumps(x))) is torch.Tensor),
    "a deep copy": lambda x: x.add_(len(vars(copy.deepcopy(x)))),
}


@pytest.mark.parametrize("use", FIRST_USES)
def test_what_the_script_does_to_a_batch_first_reaches_the_device(waits, device, use):
    def job():
        moved = []
        for step, batch in enumerate(batches()):
            if step == 3:
                FIRST_USES[use](batch["x"])
            moved.append(batch["x"].to(device))
        return moved

    torch.testing.assert_close(*twins(job, remedies=PREFETCH, device=device)[:2], rtol=0, atol=0)
    assert waits == [0, 0, 1, 1]


def test_batches_that_are_never_moved_end_as_ordinary_tensors(waits, device):
    kept = twins(lambda: [batch["x"] for batch in batches()], remedies=PREFETCH, device=device)[1]
    assert [(type(each), vars(each)) for each in kept] == [(torch.Tensor, {})] * 5
