"""The jobs of `benchmarks.threads`: typical pipelines, each with the data that it reads."""

import json
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from benchmarks import images, language, recipes, source_jobs
from benchmarks.image_peers import MEAN, STD

LENGTH = 2048


class Job(NamedTuple):
    folder: str  # Jobs that name the same folder share their data.
    prepare: Callable[[Path], None]
    dataset: Callable[[Path], Any]
    batch_size: int


def repeated(data, times):
    return data.select(np.tile(np.arange(len(data)), times))


def crops(work):
    import stoker

    data = stoker.open(work / "tar").select_columns(["jpg", "cls"])
    return repeated(data, 4).decode(jpg=stoker.Image(size=224, crop="random", flip=0.5))


def deit(work):
    import stoker
    from stoker import augment

    operations = [augment.RandAugment(count=2, magnitude=9, std=0.5), augment.Erase(p=0.25)]
    options = {"interpolation": "bicubic", "mean": MEAN, "std": STD, "augment": operations}
    data = repeated(stoker.open(work / "folder"), 4)
    data = data.decode(image=stoker.Image(size=224, crop="random", flip=0.5, **options))
    return data.mixup("image", "label", alpha=0.8, cutmix=1.0, smoothing=0.1, num_classes=1000)


def dino(work):
    import stoker

    return repeated(stoker.open(work / "folder"), 2).decode(image=recipes.dino_views())


def write_jsonl(work):
    """Writes documents of about a kilobyte, each with an ID, a URL and a score."""
    random = np.random.default_rng(0)
    words = np.array(["".join(random.choice([*"etaoinshrdlu"], n)) for n in [*range(2, 10)] * 999])
    text = " ".join(random.choice(words, 200_000))
    with (work / "documents.jsonl").open("w") as file:
        for number, size in enumerate(random.lognormal(6.5, 0.8, 300_000).astype(int).tolist()):
            start = number * 7 % 1_000_000
            row = {"id": number, "url": f"https://example.com/{number}", "score": size / 7}
            print(json.dumps(row | {"text": f"{text[start : start + size]}\n"}), file=file)


def jsonl(work):
    import stoker

    return repeated(stoker.open(work / "documents.jsonl"), 6)


def write_tokens(work):
    """Writes 30 Parquet files of about 2.6 million tokens each."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    random = np.random.default_rng(0)
    for source in range(30):
        lengths = random.lognormal(np.log(400), 1.0, 4000).astype(np.int32) + 1
        tokens = (50_000 ** random.random(lengths.sum(), np.float32)).astype(np.int32)
        lists = pa.ListArray.from_arrays(np.append(0, lengths.cumsum()).astype(np.int32), tokens)
        pq.write_table(pa.table({"tokens": lists}), work / f"{source:02}.parquet", 1000)


def packs(work, method="concat", as_sources=False):
    """Packs the files as one source or as 30. An epoch is eight passes, to keep 64 threads busy."""
    import stoker

    paths = sorted(work.glob("*.parquet")) if as_sources else [work / "*.parquet"]
    options = {"method": method, "overlong": "split"}
    sources = [stoker.open(path).pack("tokens", LENGTH, **options) for path in paths]
    return stoker.blend(sources, repetitions=[8] * len(sources))


def tokenized(work, backend="auto", length=30_000):
    import stoker

    sources = {
        name: stoker.open(work / "large" / name)
        .tokenize(language.MODEL, backend=backend)
        .pack("input_ids", LENGTH, separator=language.END_OF_TEXT)
        for name in language.WEIGHTS
    }
    return stoker.blend(sources, language.WEIGHTS, length=length)


JOBS = {
    "crops": Job("imagenet", images.prepare, crops, 64),
    "deit": Job("imagenet", images.prepare, deit, 128),
    "dino": Job("imagenet", images.prepare, dino, 64),
    "jsonl": Job("jsonl", write_jsonl, jsonl, 256),
    "packs": Job("token-sources", write_tokens, packs, 64),
    "best-fit": Job("token-sources", write_tokens, partial(packs, method="best_fit"), 64),
    "blend-of-30": Job("token-sources", write_tokens, partial(packs, as_sources=True), 64),
    "tokenize": Job("language", language.write_corpus, tokenized, 8),
    "tokenize-plain": Job(
        "language", language.write_corpus, partial(tokenized, backend="tokenizers", length=1500), 8
    ),
}
JOBS |= {
    name: Job("sources", source_jobs.write_files, dataset, 64)
    for name, dataset in source_jobs.DATASETS.items()
}
