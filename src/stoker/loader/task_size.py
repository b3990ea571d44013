"""Chooses the size and the number of a loader's tasks, from what earlier ones cost."""

import math

from stoker.dataset.node import Node, tree
from stoker.loader.executors.base import TaskResult

# Each task has a fixed overhead in Python, so batches are grouped until they reach these limits.
_TASK_SECONDS, _TASK_BYTES = 0.2, 10 << 20
# A task may be larger while it is this short, because the overhead would dominate it.
_SHORT_TASK_SECONDS, _SHORT_TASK_BYTES = 0.02, 32 << 20
# Each source adds its own overhead, and so this much to both limits of time.
_SOURCE_SECONDS = 0.002
_MAX_GROWTH = 4
# On top of `prefetch`, there is one task for each worker after the first, up to this many bytes in
# all. Tasks that are not short may instead take this much for each worker.
_EXTRA_TASKS_BYTES, _WORKER_BYTES = 256 << 20, 16 << 20


class TaskSize:
    """A loader keeps this from loop to loop, so that its tasks need to grow only once."""

    def __init__(self, node: Node) -> None:
        self._extra_seconds = _SOURCE_SECONDS * sum(not part.children for part in tree(node))
        self._most_steps = 0  # In any task so far.

    def after(self, result: TaskResult, max_steps: int, workers: int) -> tuple[int, int]:
        """Returns the steps of each later task, and how many tasks to add to `prefetch`."""
        steps = len(result.batches)
        self._most_steps = max(self._most_steps, steps)

        def fitting(seconds: float, nbytes: int) -> float:
            # The small addends prevent division by zero.
            by_time = (seconds + self._extra_seconds) / (result.seconds + 1e-9)
            return steps * min(by_time, nbytes / (result.nbytes + 1))

        usual = math.ceil(fitting(_TASK_SECONDS, _TASK_BYTES))
        short = fitting(_SHORT_TASK_SECONDS, _SHORT_TASK_BYTES)
        growth_limit = max(_MAX_GROWTH * steps, self._most_steps)
        later_steps = max(int(min(max(usual, short), growth_limit, max_steps)), 1)
        # A few short tasks already keep the GIL busy, so more would only take memory.
        extra_bytes = max(_EXTRA_TASKS_BYTES, _WORKER_BYTES * workers * (usual >= short))
        later_bytes = result.nbytes * later_steps // steps + 1
        return later_steps, min(workers - 1, extra_bytes // later_bytes)
