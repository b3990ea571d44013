"""`Dataset.config` gives JSON data without credentials."""

import functools
import json

import numpy as np
import torch
from prepared import captioned, metadataset, prepare

import stoker

from support import write_shards


def json_config(data):
    config = data.config()
    assert json.loads(json.dumps(config, allow_nan=False)) == config
    return config


def relabel(sample, password=None):
    raise AssertionError("describing a dataset runs no function")


def test_source_options_views_and_features(tmp_path):
    pattern = write_shards(tmp_path)
    data = stoker.open(pattern, allow_missing_end=True).decode(jpg=stoker.Image(size=8, flip=0.5))
    data = data.select(range(2, 20, 2)).select_columns(["jpg", "cls"]).rename_columns({"cls": "y"})
    config = json_config(data.with_format("torch", dtype=torch.float16))
    source = config["source"]
    assert (source["format"], source["paths"], source["rows"]) == ("webdataset", [pattern], 24)
    assert source["options"]["allow_missing_end"] and not source["options"]["allow_pickle"]
    assert config["views"][1:] == [
        {"view": "select", "rows": {"start": 2, "stop": 20, "step": 2}},
        {"view": "select_columns", "names": ["jpg", "cls"]},
        {"view": "rename_columns", "new_names": {"cls": "y"}},
    ]
    assert config["views"][0] == {"view": "decode", "features": {"jpg": config["features"]["jpg"]}}
    assert config["features"]["jpg"].items() >= {"type": "Image", "size": 8, "flip": 0.5}.items()
    assert config["rows"] == 9 and config["tensors"]["dtype"] == "torch.float16"


def test_blends_packs_and_stacks():
    tokens = stoker.open({"tokens": [[1] * n for n in range(1, 200)]})
    shuffled = tokens.select(np.random.default_rng(0).permutation(199))
    packs = [data.pack("tokens", 256, method="best_fit") for data in (tokens, shuffled)]
    blend = json_config(stoker.blend(packs, [1, 3], length=40))["source"]
    assert blend["format"] == "blend" and blend["shares"] == [10, 30]
    select, pack = blend["sources"][1]["views"]
    assert select["rows"]["count"] == 199
    assert (pack["length"], pack["options"]["method"]) == (256, "best_fit")
    assert json_config(tokens.bucket("tokens"))["views"][0]["column"] == "tokens"
    table = stoker.open({"a": [1.0], "b": [2.0]}).stack("x", ["a", "b"], fill=float("nan"))
    assert '["a", "b"]' in json.dumps(json_config(table)["views"])


def test_energon_settings(tmp_path):
    prepare(tmp_path / "a", {"0.tar": captioned(range(4))})
    entries = [{"path": "a", "subflavors": {"n": n}, "repetitions": n} for n in (1, 2)]
    path = metadataset(tmp_path / "m.yaml", train={"blend_epochized": entries})
    blend = json_config(stoker.open(path, video_num_frames=8))["source"]
    second = blend["sources"][1]["source"]
    assert blend["shares"] == [4, 8] and second["subflavors"] == {"n": 2}
    assert second["options"]["video_num_frames"] == 8 and second["split"] == "train"
    assert second["dataset"]["field_map"] == {"image": "jpg", "caption": "txt"}


def test_credentials_do_not_appear(tmp_path):
    class Client:
        def __repr__(self):
            return "hunter2"

        def __call__(self, value):
            return value

    flavors = {"from": "https://me:hunter2@example.org/a?sig=hunter2", "api_key": "hunter2"}
    prepare(
        tmp_path, {"0.tar": captioned([0])}, {"field_map": {"token": "txt"}, "subflavors": flavors}
    )
    data = stoker.open(tmp_path, storage_options={"secret": "hunter2"}).decode(token=Client())
    config = json_config(data.map(functools.partial(relabel, password="hunter2")))
    assert "hunter2" not in json.dumps(config)
    assert config["source"]["subflavors"]["from"] == "https://example.org/a"
    assert config["views"][-1]["function"].endswith(".relabel")
    assert config["features"]["token"]["type"] == "Mapped"
