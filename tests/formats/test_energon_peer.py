"""Datasets made by the real `energon prepare`, read by Energon and by Stoker."""

import dataclasses
import json
from collections import Counter

import numpy as np
import pytest
import yaml
from prepared import captioned, energon_prepare, metadataset, write_yaml
from recordings import melody, video_file

import stoker

from support import write_tar

pytestmark = pytest.mark.peer


def energon_samples(path, split):
    from megatron.energon import WorkerConfig, load_dataset

    config = WorkerConfig(rank=0, world_size=1, num_workers=0)
    loaded = load_dataset(path).get_datasets(training=False, split_part=split, worker_config=config)
    config.worker_activate(0)
    try:
        return [(entry, list(entry.dataset.build())) for entry in loaded.datasets]
    finally:
        config.worker_deactivate()


def assert_same(ours, theirs):
    import torch

    assert len(ours) == len(theirs) > 0
    for row, sample in zip(ours, theirs, strict=True):
        if dataclasses.is_dataclass(sample):
            sample = {
                field.name: getattr(sample, field.name) for field in dataclasses.fields(sample)
            }
        assert row.keys() == sample.keys() - {"__restore_key__", "__sources__", "__shard__"}
        for name, value in row.items():
            if isinstance(sample[name], torch.Tensor):
                torch.testing.assert_close(value, sample[name], rtol=0, atol=1e-7)
            else:
                assert value == sample[name], name


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("energon") / "vqa"
    for shard in range(3):
        write_tar(folder / f"parts/{shard}.tar", captioned(range(10 * shard, 10 * shard + 10)))
    fields = {"image": "png,jpg", "context": "json[qa][0]", "answers": "json[qa]"}
    energon_prepare(folder, "VQASample", fields)
    meta = folder / ".nv-meta"
    config = yaml.safe_load((meta / "dataset.yaml").read_text())
    write_yaml(meta / "dataset.yaml", config | {"subflavors": {"name": "vqa", "size": 1}})
    return folder


@pytest.mark.parametrize("use_tar_idx", [True, False])
@pytest.mark.parametrize("split", ["train", "val"])
def test_field_map(folder, split, use_tar_idx):
    ((_, theirs),) = energon_samples(folder, split)
    assert_same(stoker.open(folder, split=split, use_tar_idx=use_tar_idx), theirs)


def test_real_shard(shared, tmp_path):
    (tmp_path / "0.tar").write_bytes(
        (shared / "webdataset/cc12m/cc12m-train-0000.tar").read_bytes()
    )
    energon_prepare(tmp_path, "CaptioningSample", {"image": "jpg", "caption": "txt"}, "1,0,0")
    ((_, theirs),) = energon_samples(tmp_path, "train")
    assert_same(stoker.open(tmp_path), theirs)


def test_excludes_subsets_and_a_sample_loader(folder):
    meta = folder / ".nv-meta"
    excludes = ["parts/1.tar", "parts/0.tar/00{3..4}"]
    write_yaml(
        meta / "few.yaml", {"split_parts": {"train": ["parts/{0..2}.tar"]}, "exclude": excludes}
    )
    (meta / "code.py").write_text(
        "def sample_loader(raw):\n    return dict(image=raw['jpg'], caption=raw['txt'].upper())\n"
    )
    kind = {"__module__": "megatron.energon", "__class__": "CaptioningSample"}
    code = {"sample_loader": "code.py", "part_filter": ["jpg", "txt"]}
    write_yaml(meta / "code.yaml", {"sample_type": kind, **code})
    entry = {"path": "vqa", "split_config": "few.yaml", "dataset_config": "code.yaml"}
    path = metadataset(
        folder.parent / "few.yaml", train=entry | {"subset": {"range": ["10%", "80%"]}}
    )
    ((_, theirs),) = energon_samples(path, "train")
    ours = stoker.open(path, allow_code=True)
    assert len(ours) == 12
    assert_same(ours, theirs)


def test_metadataset_weights_and_subflavors(folder):
    inner = [
        {"path": "vqa", "weight": 1, "subflavors": {"name": "a", "size": 2}},
        {"path": "vqa", "weight": 4, "subflavors": {"name": "b"}, "split_part": "val"},
    ]
    metadataset(folder.parent / "inner.yaml", train={"blend": inner})
    outer = [{"path": "inner.yaml", "subflavors": {"size": 3}}, {"path": "vqa"}]
    path = metadataset(folder.parent / "outer.yaml", train={"blend": outer})
    ours = stoker.open(path)
    counts = Counter(json.dumps(flavors, sort_keys=True) for flavors in ours["__subflavors__"])
    theirs = {
        json.dumps(samples[0].__subflavors__, sort_keys=True): round(entry.weight * len(ours))
        for entry, samples in energon_samples(path, "train")
    }
    assert counts == theirs


def test_crude_video(tmp_path):
    write_tar(tmp_path / "0.tar", {"0.mp4": video_file(sound=melody(2)), "0.cls": b"7"})
    energon_prepare(tmp_path, "CrudeWebdataset", ratio="1,0,0")
    ((_, (theirs,)),) = energon_samples(tmp_path, "train")
    ours = stoker.open(tmp_path, video_num_frames=5, video_out_frame_size=None)[0]
    assert ours["cls"] == theirs["cls"] and ours["__key__"] == theirs["__key__"]
    frames = theirs["mp4"].get_video().video_clips[0]
    assert np.array_equal(ours["mp4"]["frames"], frames[[0, 12, 24, 36, 49]])
