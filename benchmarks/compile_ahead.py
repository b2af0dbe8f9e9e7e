"""max-autotune compiles its candidate kernels one by one, which takes many minutes for a convolutional network.

Here threads compile them into Triton's cache just before they are asked for. The candidates, and how they are timed and
chosen, stay torch's. Written for torch 2.11.
"""

import contextlib
import copy
from concurrent.futures import ThreadPoolExecutor, wait

from torch._inductor.runtime.coordinate_descent_tuner import CoordescTuner, get_field, set_field
from torch._inductor.runtime.triton_heuristics import CachingAutotuner
from torch._inductor.select_algorithm import AlgorithmSelectorCache

_POOL = ThreadPoolExecutor(6)
_descend, _compare = CachingAutotuner._coordinate_descent_tuning, CoordescTuner.compare_config
_benchmark = AlgorithmSelectorCache.benchmark_choices.__func__


def neighbours(tuner, config):
    for name in tuner.tunable_fields:
        value = get_field(config, name)
        for other in () if value is None else tuner.get_neighbour_values(name, value):
            set_field(neighbour := copy.deepcopy(config), name, other)
            if tuner.is_valid_config(neighbour):
                yield neighbour


def descend(kernel, *args, **kwargs):
    jobs = {}

    def compare(tuner, time, candidate, best, best_time):
        for config in (candidate, *neighbours(tuner, best)):
            if str(config) not in jobs:
                jobs[str(config)] = _POOL.submit(kernel._precompile_config, config)
        wait([jobs[str(candidate)]])
        return _compare(tuner, time, candidate, best, best_time)

    CoordescTuner.compare_config = compare
    try:
        return _descend(kernel, *args, **kwargs)
    finally:
        CoordescTuner.compare_config = _compare
        wait([job for job in jobs.values() if not job.cancel()])


def precompile(choice):
    with contextlib.suppress(Exception):  # torch meets the error again, and drops the choice
        choice.precompile()
        choice.bmreq.precompile()


def benchmark(cache, choices, *args, **kwargs):
    list(_POOL.map(precompile, choices))
    return _benchmark(cache, choices, *args, **kwargs)


def install():
    CachingAutotuner._coordinate_descent_tuning = descend
    AlgorithmSelectorCache.benchmark_choices = classmethod(benchmark)
