"""Added workers deliver the batches that the script's own process would, or none."""

import functools
import itertools
import os
import random
import weakref
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from recipes import applied, twins
from torch.utils.data import DataLoader, Dataset, IterableDataset, Sampler, Subset

WORKERS = {"loader-workers": {"workers": 2}}
COUNT = 0


class Data(Dataset):
    def __init__(self, get, size=48):
        self.get, self.size = get, size

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return self.get(index)


def epochs(data, count=2, **options):
    loader = DataLoader(data, 4, **options)
    return torch.cat([batch for _ in range(count) for batch in loader]).tolist()


def count_globally(_):
    global COUNT
    COUNT += 1
    return COUNT


def numpy_generator(_):
    generator = np.random.default_rng(0)
    return lambda index: generator.random()


def rare_draws(_):
    generator = random.Random(0)
    return lambda index: generator.random() if index % 20 == 19 else 0.0


def global_counter(_):
    global COUNT
    COUNT = 0
    return count_globally


def open_file(folder):
    (folder / "data").write_bytes(bytes(range(256)))
    file = (folder / "data").open("rb", buffering=0)
    return lambda index: file.read(1)[0]


def visits(container):
    def get(index):
        container[index] += index > 20
        return float(container[index])

    return get


def visits_in_records(_):
    records = [{"seen": 0} for _ in range(5000)]

    def get(index):
        records[index]["seen"] += index > 20
        return records[index]["seen"]

    return get


def cached_draws(_):
    count = itertools.count()
    return functools.cache(lambda index: next(count) + index)


def weakly_held(_):
    weakly_held.counts = np.zeros(100)
    return functools.partial(lambda counts, index: visits(counts())(index), weakref.ref(weakly_held.counts))


STATES = {
    "a NumPy generator": numpy_generator,
    "a generator that is rarely used": rare_draws,
    "a torch generator": lambda _: functools.partial(
        lambda generator, _: torch.rand((), generator=generator), torch.Generator().manual_seed(0)
    ),
    "a global": global_counter,
    "an open file": open_file,
    "a list": lambda _: visits([0] * 5000),
    "a large array": lambda _: visits(np.zeros(10**6)),
    "a tensor": lambda _: visits(torch.zeros(10**6)),
    "a record for each sample": visits_in_records,
    "a cache": cached_draws,
    "a weak reference": weakly_held,
}


@pytest.mark.parametrize("state", STATES)
def test_a_data_set_with_state_is_read_as_written(state, tmp_path):
    plain, loaded, said = twins(lambda: epochs(Data(STATES[state](tmp_path)), 3), remedies=WORKERS)
    assert (loaded, said.count("loader-workers steps aside")) == (plain, 1)


def test_workers_read_a_plain_data_set_in_the_scripts_order_and_leave_its_random_state():
    images = np.arange(10**6, dtype=np.float32).reshape(100, -1)
    data = Subset(Data(lambda index: torch.tensor([images[index, 0], os.getpid()]), 100), range(10, 58))
    data.dataset.parent = weakref.ref(data)  # as PyG's graphs have
    (plain, state), (loaded, same_state), said = twins(
        lambda: (epochs(data, shuffle=True), torch.get_rng_state()), remedies=WORKERS
    )
    assert [value for value, _ in loaded] == [value for value, _ in plain]
    assert len({process for _, process in loaded}) == 5
    assert (torch.equal(state, same_state), said) == (True, "")


@pytest.mark.parametrize("draw", [random.random, np.random.random, lambda: float(torch.rand((), dtype=torch.double))])
def test_global_generators_give_new_draws_in_every_batch_and_epoch(draw):
    with applied(remedies=WORKERS) as said:
        assert len(set(epochs(Data(lambda _: draw()), 3))) == 3 * 48
    assert said.getvalue() == ""


def test_a_change_by_the_script_reaches_the_very_next_batch():
    def job():
        settings, batches = SimpleNamespace(level=0), []
        for batch in DataLoader(Data(lambda index: index + settings.level), 4):
            batches += batch.tolist()
            settings.level += 100 * (len(batches) > 20)
        return batches

    plain, loaded, _ = twins(job, remedies=WORKERS)
    assert loaded == plain


def test_a_sampler_that_follows_training_is_not_run_ahead_of():
    class Following(Sampler):
        def __init__(self):
            self.latest = 0

        def __iter__(self):
            return (self.latest for _ in range(40))

    def job():
        sampler, seen = Following(), []
        for batch in DataLoader(Data(int), 2, sampler=sampler):
            seen += batch.tolist()
            sampler.latest += 1
        return seen

    plain, loaded, _ = twins(job, remedies=WORKERS)
    assert loaded == plain


def test_a_stream_is_not_repeated():
    class Stream(IterableDataset):
        def __iter__(self):
            return iter(range(16))

    with applied(remedies=WORKERS):
        assert epochs(Stream(), 1) == list(range(16))


def test_an_error_and_a_batch_that_cannot_be_pickled_come_as_written():
    with applied(remedies=WORKERS):
        assert len(list(DataLoader(Data(lambda index: lambda: index), 4, collate_fn=list))) == 12
        with pytest.raises(ZeroDivisionError):
            epochs(Data(lambda index: 1 / (index - 30)))


@pytest.mark.parametrize("has_state", [False, True])
def test_the_scripts_own_workers_are_added_to_only_without_state(has_state):
    get = numpy_generator(None) if has_state else float
    with applied(remedies=WORKERS):
        rows = epochs(Data(lambda index: torch.tensor([get(index), os.getpid()])), 1, num_workers=1)
    assert len({process for _, process in rows}) == (1 if has_state else 2)
