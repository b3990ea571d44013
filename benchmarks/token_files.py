"""Loads shuffled samples of 2,048 tokens from a Megatron pair, beside Megatron's `GPTDataset`.

Every contender gives batches of 32 with the inputs, the shifted targets and the positions as int64
tensors, and a mask. Megatron runs with its cheapest settings: the file is memory-mapped, there is
no attention mask, and positions do not restart at documents, so it computes them once. Stoker's do
restart. Megatron's indexes are cached, and its first batch is slow because it imports its models.
"""

from functools import partial
from types import SimpleNamespace

import numpy as np

from benchmarks.harness import CORES, Contender, Workload

DOCUMENTS, LENGTH, BATCH, END = 200_000, 2048, 32, 50256


def import_megatron():
    import torch

    # Megatron's models call this on import, and recent versions of torch lack it.
    vars(torch.jit).setdefault("script", lambda function: function)
    from megatron.core.msc_utils import MultiStorageClientFeature

    MultiStorageClientFeature.disable()  # The files are local, so plain reads are faster.


def prepare(work):
    """Writes about 130 million tokens, in documents with log-normal lengths like web text."""
    import_megatron()
    from megatron.core.datasets.indexed_dataset import IndexedDatasetBuilder

    random = np.random.default_rng(0)
    builder = IndexedDatasetBuilder(str(work / "web.bin"), np.uint16)
    for size in random.lognormal(6, 1, DOCUMENTS).astype(int).tolist():
        builder.add_document(np.append(random.integers(END, size=size), END), [size + 1])
    builder.finalize(str(work / "web.idx"))


def stoker_loader(name, options, work):
    import torch

    import stoker

    torch.set_num_threads(1)  # Further threads only slow down copies as small as these.
    packs = stoker.open(work / name, **options).pack("input_ids", LENGTH + 1, overlap=1)
    packs = packs.select_columns(["input_ids", "position_ids", "mask"]).with_format("torch")
    loader = stoker.Loader(packs, BATCH, shuffle=True)

    def epoch():
        for batch in loader:
            tokens = batch["input_ids"]
            inputs, _targets = tokens[:, :-1].contiguous(), tokens[:, 1:].contiguous()
            yield inputs.numel()

    return epoch


def gpt_dataset(work):
    import_megatron()
    from megatron.core.datasets.gpt_dataset import GPTDataset, GPTDatasetConfig
    from megatron.core.datasets.utils import Split

    prefix = str(work / "web")
    config = GPTDatasetConfig(
        random_seed=0,
        sequence_length=LENGTH,
        blend=([prefix], None),
        split="1,0,0",
        path_to_cache=str(work / "megatron-cache"),
        tokenizer=SimpleNamespace(vocab_size=END + 1, eod=END, unique_identifiers="random"),
        reset_position_ids=False,
        reset_attention_mask=False,
        eod_mask_loss=False,
        create_attention_mask=False,
    )
    documents = GPTDataset.build_low_level_dataset(prefix, config)
    numbers = np.arange(len(documents), dtype=np.int32)
    return GPTDataset(documents, prefix, numbers, None, Split.train, config)


def megatron(workers, work):
    import torch

    dataset = gpt_dataset(work)
    # The dataset shuffles itself, so the loader reads it in order, as Megatron's sampler does.
    options = {"num_workers": workers, "persistent_workers": True, "prefetch_factor": 4}
    torch.set_num_threads(1)
    loader = torch.utils.data.DataLoader(dataset, BATCH, **(options if workers else {}))
    return lambda: (batch["tokens"].numel() for batch in loader)


WORKLOADS = [
    Workload(
        "megatron",
        "shuffled samples from a Megatron pair",
        "tokens",
        prepare,
        {
            "stoker": Contender(partial(stoker_loader, "web", {}), "stoker"),
            "stoker-flat": Contender(
                partial(stoker_loader, "web.bin", {"format": "tokens", "dtype": "uint16"}),
                "reference",
            ),
            **{
                f"megatron-{workers}-workers": Contender(partial(megatron, workers))
                for workers in (0, CORES, 2 * CORES)
            },
        },
    )
]
