"""Runs the other loaders' code that the migration page shows, each block in a new interpreter."""

import re
import shutil
import sys
import textwrap
from pathlib import Path

import pytest
from prepared import energon_prepare

from jobs import job_environment
from pages import page_environment
from support import TF_PYTHON, run_python

PAGE = Path(__file__).parents[1] / "docs" / "guides" / "migrating.md"
TEXT = PAGE.read_text()
CODE_BLOCKS = dict(
    re.findall(r"^## ([^\n]*)\n.*?^```text\n(.*?)^```", TEXT, re.DOTALL | re.MULTILINE)
)
COMMON = "MEAN, STD, rank, world_size = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225), 0, 1\n"

# Each program defines the names that a block uses, runs it at BLOCK, and checks the result.
PROGRAMS = {
    "torch's DataLoader": """
        import torch.distributed as dist
        from torch.utils.data import DataLoader, DistributedSampler
        from torchvision.datasets import ImageFolder
        from torchvision.transforms import *

        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        BLOCK
        assert [images.shape for images, _ in loader] == [(4, 3, 224, 224)] * 2
        dist.destroy_process_group()
    """,
    "WebDataset": """
        import webdataset as wds
        from torchvision.transforms import Compose, RandomResizedCrop, ToTensor

        transform = Compose([RandomResizedCrop(224), ToTensor()])
        BLOCK
        assert [images.shape for images, _ in data] == [(16, 3, 224, 224)] * 4
    """,
    "Energon": """
        from megatron.energon import DefaultTaskEncoder as Encoder
        from megatron.energon import WorkerConfig, get_savable_loader, get_train_dataset

        BLOCK
        assert len(next(iter(loader)).caption) == 8
    """,
    "Hugging Face": """
        import tokenizers
        from datasets import load_from_disk
        from datasets.distributed import split_dataset_by_node
        from torch.utils.data import DataLoader
        from transformers import DataCollatorWithPadding, PreTrainedTokenizerFast

        words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"_": 0, "good": 1}, "_"))
        tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, pad_token="_")
        tokenize = lambda batch: tokenizer(batch["text"])
        BLOCK
        assert [batch["input_ids"].shape for batch in loader] == [(2, 1)] * 2
    """,
    "TFDS": """
        import tensorflow as tf
        import tensorflow_datasets as tfds
        from tensorflow_datasets.core import visibility
        from tensorflow_datasets.core.utils import gcs_utils

        # Otherwise it looks for the name in catalogues on the internet.
        gcs_utils._is_gcs_disabled = True
        visibility.set_availables([visibility.DatasetType.TFDS_PUBLIC])
        crop_and_flip = lambda row: tf.image.resize(row["images"]["jpeg"], (224, 224))
        BLOCK
        assert next(iter(data)).shape == (2, 224, 224, 3)
    """,
    "DALI": """
        from nvidia.dali import fn, pipeline_def, types

        BLOCK
        images, _ = pipeline(batch_size=4, num_threads=1, device_id=None).run()
        assert images.as_array().shape == (4, 3, 224, 224)
    """,
    "MLIO": """
        import numpy as np
        from stoker.compat import mlio
        from stoker.compat.mlio.integ.numpy import as_numpy

        BLOCK
        assert x.shape == (2, 2)
    """,
}


def test_every_block_has_a_program():
    assert CODE_BLOCKS.keys() == PROGRAMS.keys() and len(CODE_BLOCKS) == TEXT.count("```text")


@pytest.mark.peer
@pytest.mark.parametrize("loader", PROGRAMS)
def test_other_loaders_blocks_run(loader, tmp_path, monkeypatch):
    if loader == "DALI" and sys.platform != "linux":
        pytest.skip("DALI is built for Linux alone")
    with page_environment(PAGE, tmp_path, monkeypatch):
        if loader == "Energon":  # It needs more of its own index than Stoker does.
            shutil.rmtree(tmp_path / "coco" / ".nv-meta")
            fields = {"image": "jpg", "caption": "txt"}
            energon_prepare(tmp_path / "coco", "CaptioningSample", fields, "1,0,0")
        code = COMMON + textwrap.dedent(PROGRAMS[loader]).replace("BLOCK", CODE_BLOCKS[loader])
        python = TF_PYTHON if loader == "TFDS" else sys.executable
        environment = job_environment() | {"HF_HUB_OFFLINE": "1"}
        run_python(code, python=python, cwd=tmp_path, env=environment)
