"""python -m benchmarks.language [rate|start|resume ...]: from raw text to batches of packs.

The text is the source code and the docs of this environment's packages, cut into documents with
about the lengths of web pages. Three sources of Parquet files are tokenised with GPT-2's tokenizer,
packed to 2,048 tokens with an end-of-text token after each document, blended 5:3:2, shuffled and
batched by 8. Every measurement runs in a new process with an empty cache. Its clock starts before
the files are opened, and leaves out the set-up, which is imports and loading the tokenizer.

- `rate` times the first 10 million tokens of Stoker and of other loaders, over several rounds.
- `start` times the first batch, on the corpus and on ten times as much.
- `resume` times the first steps after resuming early and late in the larger corpus.
"""

import argparse
import json
import os
import random
import resource
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from functools import partial
from itertools import islice
from pathlib import Path

from benchmarks.harness import CORES, ROOT

MODEL, END_OF_TEXT, LENGTH, BATCH_SIZE, STEPS = "openai-community/gpt2", 50256, 2048, 8, 610
WEIGHTS = {"a": 0.5, "b": 0.3, "c": 0.2}
SHARDS, SHARD_ROWS, GROUP_ROWS = 4, 1500, 250
# The larger corpus has about 300 million tokens, so its late position is in its first pass.
RESUME_POSITIONS = {"early": 800, "late": 80_000}
RESUME_STEPS = 32


def write_corpus(folder):
    """Writes 60 MB of text to `small`, and ten copies of every shard to `large`."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    chance = random.Random(0)
    packages = {Path(path) for path in sys.path if path.endswith("site-packages")}
    suffixes = {".py", ".md", ".rst"}
    paths = sorted(p for root in packages for p in root.rglob("*") if p.suffix in suffixes)
    chance.shuffle(paths)

    def cut_documents():
        for path in filter(Path.is_file, paths):
            text, start = path.read_text(errors="ignore"), 0
            while len(text) - start > 200:
                yield text[start : (start := start + 200 + int(chance.lognormvariate(7.8, 1)))]

    documents = cut_documents()
    for name in WEIGHTS:
        small, large = folder / "small" / name, folder / "large" / name
        small.mkdir(parents=True, exist_ok=True)
        large.mkdir(parents=True, exist_ok=True)
        for shard in range(SHARDS):
            table = pa.table({"text": list(islice(documents, SHARD_ROWS))})
            pq.write_table(table, path := small / f"{shard}.parquet", row_group_size=GROUP_ROWS)
            for copy in range(10):
                shutil.copyfile(path, large / f"{shard}-{copy}.parquet")


# A contender does its imports and loads its tokenizer. It returns a function that opens a corpus,
# and returns an iterable of batches.


def with_stoker(backend="auto", position=0):
    import pyarrow.parquet  # noqa: F401  Stoker imports it on first use, inside the clock.

    import stoker
    from stoker import Loader, blend

    stoker.open({"text": ["This loads the tokenizer."]}).tokenize(MODEL, backend=backend)

    def start(corpus):
        sources = {
            name: stoker.open(corpus / name)
            .tokenize(MODEL, backend=backend)
            .pack("input_ids", LENGTH, separator=END_OF_TEXT)
            for name in WEIGHTS
        }
        loader = Loader(blend(sources, WEIGHTS, length=10**6), BATCH_SIZE, shuffle=True)
        if position:
            loader.load_state_dict(loader.state_dict() | {"position": position})
        return loader

    return start


def with_zephon(fast=False):
    from transformers import AutoTokenizer
    from zephon import Pipeline
    from zephon.io import Dataset
    from zephon.work import MixtureSpec, StaticMixtureWorkSource

    if fast:
        import fastokens

        fastokens.patch_transformers()
    tokenizer = AutoTokenizer.from_pretrained(MODEL, model_max_length=10**9)

    def start(corpus):
        sources = [Dataset.from_path(name, str(corpus / name)) for name in WEIGHTS]
        work = StaticMixtureWorkSource(
            datasets=sources, mixture=MixtureSpec(WEIGHTS), chunk_size=1000, seed=0
        )
        tokens = Pipeline(work).tokenize(tokenizer, field="text", add_attention_mask=False)
        batches = tokens.pack_flat(LENGTH, algorithm="wrap").batch(BATCH_SIZE)
        return (batch.to_training() for batch in batches)

    return start


def with_datasets():
    """It tokenises and packs the whole corpus before the first batch."""
    import datasets
    import numpy as np
    from tokenizers import Tokenizer

    datasets.disable_progress_bars()
    tokenizer = Tokenizer.from_pretrained(MODEL)

    def pack(rows):
        encodings = tokenizer.encode_batch_fast(rows["text"])
        ids = np.concatenate([[*encoding.ids, END_OF_TEXT] for encoding in encodings])
        return {"ids": list(ids[: len(ids) - len(ids) % LENGTH].astype("u2").reshape(-1, LENGTH))}

    def start(corpus):
        cache = os.environ["STOKER_CACHE"]
        sources = [
            datasets.Dataset.from_parquet(f"{corpus / name}/*.parquet", cache_dir=cache)
            .map(pack, batched=True, remove_columns="text")
            .shuffle(seed=0)
            for name in WEIGHTS
        ]
        mixture = datasets.interleave_datasets(
            sources, list(WEIGHTS.values()), seed=0, stopping_strategy="all_exhausted"
        )
        return mixture.with_format("numpy").iter(BATCH_SIZE)

    return start


CONTENDERS = {
    "stoker": with_stoker,
    "stoker, plain tokenizers": partial(with_stoker, backend="tokenizers"),
    "zephon": with_zephon,
    "zephon, fastokens": partial(with_zephon, fast=True),
    "datasets": with_datasets,
}


def serve(name, corpus, steps, options):
    """Runs in a contender's process, and prints its measurements."""
    set_up = time.perf_counter()
    start = CONTENDERS[name](**options)
    began, cpu_before, first, count = time.perf_counter(), time.process_time(), None, 0
    for _ in islice(start(Path(corpus)), steps):
        seconds, cpu = time.perf_counter() - began, time.process_time() - cpu_before
        first, count = first or seconds, count + 1
    assert count == steps, f"{name} gave {count} batches"
    unit = 1 if sys.platform == "darwin" else 1024
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
    times = {"set-up": began - set_up, "first": first, "seconds": seconds, "cpu": cpu}
    print(json.dumps({**times, "memory": peak}), flush=True)


def run(arguments, index_dir=None):
    """Runs Python with an empty cache, and returns the last line that it prints."""
    with tempfile.TemporaryDirectory() as cache:
        variables = {"STOKER_CACHE": cache, "STOKER_INDEX_DIR": str(index_dir or "")}
        variables |= {"HF_HUB_DISABLE_TELEMETRY": "1", "AWS_EC2_METADATA_DISABLED": "true"}
        result = subprocess.run(
            [sys.executable, *arguments], cwd=ROOT, env=os.environ | variables, capture_output=True
        )
    if result.returncode:
        raise RuntimeError(result.stderr.decode()[-2000:])
    return result.stdout.splitlines()[-1]


def measure(name, corpus, steps, index_dir=None, **options):
    call = f"serve({name!r}, {str(corpus)!r}, {steps}, {options!r})"
    return json.loads(run(["-c", f"from benchmarks.language import serve; {call}"], index_dir))


def medians(results):
    return {key: statistics.median(result[key] for result in results) for key in results[0]}


def print_table(title, header, rows):
    print(f"{title} ({CORES} cores)\n")
    for row in [header, ["---"] * len(header), *rows]:
        print(f"| {' | '.join(row)} |")
    print(flush=True)


HEADER = ["Million tokens/s", "CPU, s", "First batch, s", "Set-up, s", "Memory, MB"]


def cells(runs):
    typical = medians(runs)
    millions = STEPS * BATCH_SIZE * LENGTH / typical["seconds"] / 1e6
    numbers = millions, typical["cpu"], typical["first"], typical["set-up"]
    return [*(f"{number:.2f}" for number in numbers), f"{typical['memory'] / 1e6:,.0f}"]


def rate(folder, options):
    results = {name: [] for name in options.only or CONTENDERS}
    for _ in range(options.rounds):
        for name in list(results):
            try:
                results[name].append(measure(name, folder / "small", STEPS))
            except RuntimeError as error:
                print(f"{name} did not run: {error}", file=sys.stderr)
                del results[name]

    def ratio(ours, theirs):
        """The machine's speed drifts, so contenders are compared within each round."""
        pairs = zip(results[ours], results[theirs], strict=True)
        return f"{statistics.median(b['seconds'] / a['seconds'] for a, b in pairs):.2f}"

    ours = [name for name in results if name.startswith("stoker")]
    rows = [
        [name, *cells(runs), *(ratio(own, name) for own in ours)] for name, runs in results.items()
    ]
    print_table("Raw text to packs", ["Contender", *HEADER, *(f"{n} / this" for n in ours)], rows)


def start(folder, options):
    results = {"small": [], "large": []}
    for _ in range(options.rounds):
        for size, runs in results.items():
            runs.append(measure("stoker", folder / size, STEPS))
    rows = []
    for label, runs in zip(("60 MB", "600 MB"), results.values(), strict=True):
        total = statistics.median(run["set-up"] + run["first"] for run in runs)
        rows.append([label, *cells(runs), f"{total:.2f}"])
    print_table("Starting", ["Text", *HEADER, "Set-up and first batch, s"], rows)


def resume(folder, options):
    corpus, rows = folder / "large", []
    with tempfile.TemporaryDirectory() as counted:
        began = time.perf_counter()
        for name in WEIGHTS:
            run(["-m", "stoker", "index", str(corpus / name), "--tokenizer", MODEL], counted)
        print(f"`stoker index --tokenizer` took {time.perf_counter() - began:.1f} s.\n")
        for label, index_dir in (("in index_dir", counted), ("none", None)):
            results = {position: [] for position in RESUME_POSITIONS.values()}
            for _ in range(options.rounds):
                for position, runs in results.items():
                    runs.append(
                        measure("stoker", corpus, RESUME_STEPS, index_dir, position=position)
                    )
            for position, runs in results.items():
                typical = medians(runs)
                numbers = [f"{position * LENGTH / 1e6:,.1f}", f"{typical['first']:.2f}"]
                rows.append([label, *numbers, f"{typical['seconds']:.2f}", f"{typical['cpu']:.2f}"])
    header = [
        "Token counts",
        "Million tokens before",
        "First batch, s",
        f"{RESUME_STEPS} steps, s",
        "CPU, s",
    ]
    print_table("Resuming", header, rows)


def main():
    parts = {"rate": rate, "start": start, "resume": resume}
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("parts", nargs="*", default=list(parts), help=", ".join(parts))
    parser.add_argument("--only", action="append", choices=CONTENDERS, help="a contender of `rate`")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--work", type=Path, default=ROOT / "target" / "benchmarks")
    options = parser.parse_args()
    if unknown := set(options.parts) - set(parts):
        parser.error(f"unknown part {unknown.pop()!r}; choose from {', '.join(parts)}")
    folder = options.work.absolute() / "language"
    if not (ready := folder / "prepared").exists():
        write_corpus(folder)
        ready.touch()
    for part in options.parts:
        parts[part](folder, options)


if __name__ == "__main__":
    main()
