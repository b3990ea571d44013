"""How much each executor slows a training step that holds the GIL throughout.

The step is about 20 ms of pure Python, and takes a batch of 16 photos. It uses one core, and the
workers use the others. The `+map` contenders add about 0.5 ms of Python per sample.
"""

import atexit
import contextlib
import sys
from functools import partial

from benchmarks import images
from benchmarks.harness import CORES, ROOT, Contender, Workload

STEPS, BATCH = 48, 16
STEP_LOOPS, MAP_LOOPS = 500_000, 12_000
WORKERS = max(CORES - 1, 1)


def python_work(loops):
    total = 0
    for number in range(loops):
        total += number & 7
    return total


def annotate(sample):
    return {"total": python_work(MAP_LOOPS)}


def train(batches):
    def epoch():
        for _ in batches:
            python_work(STEP_LOOPS)
            yield 1

    return epoch


def train_with_loader(work, executor, mapped):
    import stoker

    if executor == "ray":
        sys.path.append(str(ROOT / "tests"))
        from ray_cluster import ray_cluster

        stack = contextlib.ExitStack()
        stack.enter_context(ray_cluster(WORKERS))
        atexit.register(stack.close)
    data = stoker.open(work / "tar").select_columns(["jpg", "cls"]).select(range(STEPS * BATCH))
    data = data.decode(jpg=stoker.Image(size=224, crop="random", flip=0.5))
    data = data.map(annotate) if mapped else data
    return train(stoker.Loader(data, BATCH, shuffle=True, threads=WORKERS, executor=executor))


WORKLOADS = [
    Workload(
        "executors",
        "a GIL-bound training step, fed by each executor",
        "steps",
        images.prepare,
        {
            "no-loader": Contender(lambda work: train(range(STEPS)), "reference"),
            **{
                executor + "+map" * mapped: Contender(
                    partial(train_with_loader, executor=executor, mapped=mapped), "stoker"
                )
                for mapped in (False, True)
                for executor in ("threads", "processes", "ray")
            },
        },
        folder="imagenet",
    )
]
