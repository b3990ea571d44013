"""Writes datasets in the layout of `energon prepare`."""

import json
import subprocess
import sys
import tarfile

import numpy as np
import yaml

from support import picture, write_tar

CAPTIONS = {
    "sample_type": {"__module__": "megatron.energon", "__class__": "CaptioningSample"},
    "field_map": {"image": "jpg", "caption": "txt"},
}
CRUDE = {"__module__": "megatron.energon", "__class__": "CrudeWebdataset"}


def captioned(numbers):
    members = {}
    for number in numbers:
        members[f"{number:03}.jpg"] = picture(number)
        members[f"{number:03}.txt"] = b"caption %d" % number
        members[f"{number:03}.json"] = json.dumps({"label": number, "qa": [f"q{number}"]}).encode()
    return members


def write_yaml(path, document):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(yaml.safe_dump(document, sort_keys=False))
    return path


def prepare(folder, shards, config=CAPTIONS, splits=None, exclude=()):
    """Writes the shards and Energon's metadata. `shards` maps each tar's name to its members."""
    counts = {}
    for name, members in shards.items():
        starts, end = {}, 0
        with tarfile.open(write_tar(folder / name, members)) as tar:
            for member in tar:
                starts.setdefault(member.name.split(".")[0], member.offset)
                end = member.offset_data + -(-member.size // 512) * 512
        np.array([*starts.values(), end], np.uint64).tofile(folder / f"{name}.idx")
        counts[name] = len(starts)
    parts = splits or {"train": list(shards), "val": [], "test": []}
    write_yaml(folder / ".nv-meta/split.yaml", {"split_parts": parts, "exclude": list(exclude)})
    write_yaml(folder / ".nv-meta/dataset.yaml", config)
    (folder / ".nv-meta/.info.json").write_text(json.dumps({"shard_counts": counts}))
    return folder


def metadataset(path, kind="MetadatasetV2", **splits):
    return write_yaml(path, {"__module__": "megatron.energon", "__class__": kind, "splits": splits})


def energon_prepare(folder, sample_type, field_map=None, ratio="2,1,0"):
    """Runs the real `energon prepare`, for the tests that compare with Energon."""
    command = [sys.executable, "-c", "from megatron.energon.cli.main import main; main()"]
    command += ["prepare", str(folder), "--non-interactive", "--split-ratio", ratio]
    command += ["--sample-type", sample_type, "--num-workers", "1"]
    command += ["--field-map", json.dumps(field_map)] if field_map else []
    subprocess.run(command, check=True, capture_output=True)
