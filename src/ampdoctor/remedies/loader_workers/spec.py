from __future__ import annotations

from dataclasses import dataclass

from ..spec import Edit, Fidelity, Scope, SetKeywords, Spec, Workload


@dataclass(frozen=True)
class Options:
    workers: int = 4


def _edit(options: Options, workload: Workload) -> list[Edit]:
    if workload.workers_keyword:
        callee, keyword = workload.workers_keyword
        return [SetKeywords(callee, {keyword: str(options.workers)})]
    keywords = {"num_workers": str(options.workers), **({"pin_memory": "True"} if workload.on_gpu else {})}
    return [SetKeywords("DataLoader", keywords, workload.loader_line)] if workload.loader_line else []


SPEC = Spec(
    title="loader workers",
    does="Loads a DataLoader's batches ahead in worker processes, and pins them when there is a GPU. A batch is used "
    "only if the data set was the same before and after loading it as it is in the script's own process.",
    applies="The step waits for a DataLoader over a map-style data set.",
    numbers="The same samples in the same order. Augmentations that use a global random generator get a new seed "
    "for each batch.",
    steps_aside="For a data set that changes as it is read, such as by a counter, a cache or its own generator, or "
    "that holds an open file or a connection; for an `IterableDataset`; and for a sampler of the script's own.",
    options=Options,
    scope=Scope.STEP,
    fidelity=Fidelity.EXACT,
    edit=_edit,
    workers=lambda options: options.workers,
    own_process=True,  # a loader that is already running keeps its workers
    changes_loading=True,
)
