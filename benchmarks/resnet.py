"""python -m benchmarks.resnet: trains ResNet-50 on one NVIDIA GPU, fed by each loader in turn.

The model is channels-last and runs under bfloat16 autocast, with SGD. Every loader delivers random
resized crops of 224 pixels, flipped and normalised, in batches of 256. `model_alone` trains on one
batch that is already on the GPU, which is the ceiling.

Each number of cores gets a new process that is pinned to them, trainer included. A loader's epoch
is longer than the run, so the rates are those of the steady state. No network is used.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import time
from contextlib import closing
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks import gpu, harness
from benchmarks import image_peers as peers

REPEATS = 200  # How many times an epoch holds each image.


def model_alone(work, cores):
    import torch

    images = torch.randn(gpu.BATCH, 3, peers.SIZE, peers.SIZE, device="cuda")
    images = images.contiguous(memory_format=torch.channels_last)
    labels = torch.randint(1000, (gpu.BATCH,), device="cuda")
    while True:
        yield images, labels


def stoker_batches(work, cores, decoder="auto", seek=False):
    import stoker

    data = stoker.open(work / "tar").select_columns(["jpg", "cls"])
    if seek:
        data.build_index(jpeg=True)
    image = stoker.Image(
        size=peers.SIZE, crop="random", flip=0.5, decoder=decoder, **gpu.NORMALIZATION
    )
    data = data.select(list(range(gpu.IMAGES)) * REPEATS).decode(jpg=image).with_format("torch")
    loader = stoker.Loader(
        data, gpu.BATCH, shuffle=True, device="cuda", normalize_on_device=True, threads=cores
    )
    with closing(loader):
        while True:
            for batch in loader:
                yield batch["jpg"], batch["cls"]


def torchvision_batches(work, cores):
    """DataLoader workers decode to uint8 with libjpeg-turbo, and the GPU normalises."""
    import torch
    from torchvision.datasets import ImageFolder
    from torchvision.io import decode_image

    read = partial(decode_image, mode="RGB")
    folder = ImageFolder(work / "folder", peers.transform(), loader=read)
    dataset = torch.utils.data.ConcatDataset([folder] * REPEATS)
    loader = torch.utils.data.DataLoader(
        dataset, gpu.BATCH, shuffle=True, num_workers=cores, pin_memory=True
    )
    mean, std = (
        255 * torch.tensor(x, device="cuda")[:, None, None] for x in (peers.MEAN, peers.STD)
    )
    while True:
        for images, labels in loader:
            images = images.cuda(non_blocking=True)
            yield (images - mean).div_(std), labels.cuda(non_blocking=True)


def dali_batches(work, cores):
    """DALI decodes each crop on the GPU, and resizes and normalises there."""
    from nvidia.dali import fn, pipeline_def, types
    from nvidia.dali.plugin.pytorch import DALIGenericIterator

    @pipeline_def(batch_size=gpu.BATCH, num_threads=min(cores, 4), device_id=0)
    def pipeline():
        files, labels = fn.readers.file(file_root=str(work / "folder"), random_shuffle=True)
        images = fn.decoders.image_random_crop(
            files, device="mixed", random_area=[0.08, 1], random_aspect_ratio=[3 / 4, 4 / 3]
        )
        images = fn.resize(images, size=[peers.SIZE] * 2, interp_type=types.INTERP_LINEAR)
        mean, std = ([255 * value for value in values] for values in (peers.MEAN, peers.STD))
        images = fn.crop_mirror_normalize(
            images, mean=mean, std=std, mirror=fn.random.coin_flip(), output_layout="HWC"
        )
        return images, labels.gpu()

    for (batch,) in DALIGenericIterator(pipeline(), ["images", "labels"]):
        yield batch["images"].permute(0, 3, 1, 2), batch["labels"].view(-1).long()


CONTENDERS = {
    "model_alone": model_alone,
    "stoker": stoker_batches,
    "stoker_gpu": partial(stoker_batches, decoder="gpu"),
    "stoker_seek": partial(stoker_batches, seek=True),
    "dali": dali_batches,
    "torchvision": torchvision_batches,
}


def training_step():
    """Returns a function that trains a new ResNet-50 on one batch."""
    import torch
    from torchvision.models import resnet50

    torch.backends.cudnn.benchmark = True
    model = resnet50().to("cuda", memory_format=torch.channels_last)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.001, momentum=0.9, fused=True)

    def step(images, labels):
        with torch.autocast("cuda", torch.bfloat16):
            scores = model(images.contiguous(memory_format=torch.channels_last))
            loss = torch.nn.functional.cross_entropy(scores, labels % 1000)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def images_per_second(batches, step, seconds):
    """Runs steps for at least `seconds`, and returns their rate once the GPU has finished them."""
    import torch

    start, count, previous = time.perf_counter(), 0, None
    while time.perf_counter() - start < seconds:
        images, labels = next(batches)
        step(images, labels)
        count += len(images)
        # Staying one step ahead keeps the GPU busy. Running further ahead would fill CUDA's queue,
        # where the trainer busy-waits on a core that the loader could use.
        finished = torch.cuda.Event(blocking=True)
        finished.record()
        if previous:
            previous.synchronize()
        previous = finished
    previous.synchronize()
    return count / (time.perf_counter() - start)


def measure(work, cores, names, rounds, seconds):
    """Yields each contender's name, its rates while training, and its rates with no model."""
    step = training_step()
    with closing(model_alone(work, cores)) as batches:
        step(*next(batches))  # cuDNN chooses its algorithms in the first step.
    for name in names:
        with TemporaryDirectory() as cache, closing(CONTENDERS[name](work, cores)) as batches:
            os.environ["STOKER_CACHE"] = cache  # No contender may find another's seek index.
            try:
                next(batches)
            except ImportError as error:
                print(f"{name} did not run: {error}", file=sys.stderr)
                continue
            # The first round of each kind is dropped, since it uses batches that were prefetched.
            training = [images_per_second(batches, step, seconds) for _ in range(rounds + 1)][1:]
            idle = partial(images_per_second, batches, lambda images, labels: None, seconds)
            loading = [] if name == "model_alone" else [idle(), idle()][1:]
        yield name, training, loading


def report(results):
    rows = [["Cores", "Loader", "Training, images/s", "Range", "Loader alone, images/s"]]
    rows.append(["---"] * len(rows[0]))
    for cores, name, training, loading in results:
        low, rate, high = (f"{pick(training):,.0f}" for pick in (min, statistics.median, max))
        alone = f"{loading[0]:,.0f}" if loading else ""
        rows.append([str(cores), name, rate, f"{low} to {high}", alone])
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cores", type=int, nargs="+", default=sorted({harness.CORES, 2})[::-1])
    parser.add_argument("--only", nargs="+", choices=CONTENDERS, default=list(CONTENDERS))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=3, help="the length of a round")
    parser.add_argument("--work", type=Path, default=harness.ROOT / "target" / "benchmarks")
    parser.add_argument("--pinned", type=int, help=argparse.SUPPRESS)
    options = parser.parse_args()
    work = options.work.absolute() / "gpu"
    if cores := options.pinned:
        for result in measure(work, cores, options.only, options.rounds, options.seconds):
            print(json.dumps([cores, *result]), flush=True)
        return
    if max(options.cores) > harness.CORES:
        parser.error(f"this process may use only {harness.CORES} cores")
    harness.prepared(work, gpu.prepare)
    results = []
    for cores in options.cores:
        child = subprocess.run(
            [sys.executable, "-m", "benchmarks.resnet", *sys.argv[1:], f"--pinned={cores}"],
            preexec_fn=partial(os.sched_setaffinity, 0, sorted(os.sched_getaffinity(0))[:cores]),
            stdout=subprocess.PIPE,
            text=True,
        )
        results += map(json.loads, child.stdout.splitlines())
        if child.returncode:
            print(f"The run on {cores} cores failed.", file=sys.stderr)
    print(report(results))


if __name__ == "__main__":
    main()
