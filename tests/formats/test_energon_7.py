"""Features of Energon 7: its YAML scalars, the `decoder` entry, more media, and msc:// URLs."""

import pytest
from prepared import CAPTIONS, CRUDE, captioned, metadataset, prepare, write_yaml
from recordings import video_file

import stoker

from servers.s3 import KEY, SECRET
from support import optional

SHARDS = {"0.tar": captioned(range(3))}
SCALARS = """
subflavors:
  a: off
  b: On
  c: 010
  d: 1e-3
  e: "010"
  f: Yes
  g: 2024-01-02
  h: 1:30
  i: 0x1F
  j: [~, NULL, 1_000, -2.5, .inf, e5]
  7: seven
  no: "no"
"""
EXPECTED = {"a": "off", "b": "On", "c": 10, "d": 0.001, "e": "010", "f": True, "g": "2024-01-02"}
EXPECTED |= {"h": "1:30", "i": "0x1F", "j": [None, None, 1000, -2.5, ".inf", "e5"]}
EXPECTED |= {"7": "seven", "no": "no"}


def test_unquoted_values_are_read_as_energon_reads_them(tmp_path):
    with (prepare(tmp_path, SHARDS) / ".nv-meta/dataset.yaml").open("a") as file:
        file.write(SCALARS)
    assert repr(stoker.open(tmp_path)[0]["__subflavors__"]) == repr(EXPECTED)


@pytest.mark.peer
def test_energon_agrees_on_those_values():
    from megatron.energon.eyaml import load_yaml

    assert repr(load_yaml(SCALARS.encode())["subflavors"]) == repr(EXPECTED)


@pytest.mark.parametrize(("suffix", "codec"), [("avi", "mpeg4"), ("flv", "libx264")])
def test_avi_and_flv_are_videos(tmp_path, suffix, codec):
    prepare(tmp_path, {"0.tar": {f"0.{suffix}": video_file(suffix, codec, 10)}}, CRUDE)
    assert stoker.open(tmp_path, video_num_frames=4)[0][suffix]["frames"].shape == (4, 3, 224, 224)


def with_decoder(folder, decoder):
    members = captioned([0]) | {"000.mp4": video_file(count=7)}
    return prepare(folder, {"0.tar": members}, CRUDE | {"decoder": decoder})


def test_the_decoder_entry_sets_the_options(tmp_path):
    decoder_class = {"__module__": "megatron.energon", "__class__": "SampleDecoder"}
    folder = with_decoder(
        tmp_path / "a", decoder_class | {"image_decode": "rgb8", "av_decode": "torch"}
    )
    row = stoker.open(folder)[0]
    assert row["jpg"].shape == (32, 48, 3) and row["mp4"]["frames"].shape == (7, 3, 64, 96)
    lazy = stoker.open(with_decoder(tmp_path / "b", {"av_decode": "AVDecoder"}))[0]["mp4"]
    assert lazy.get_frames(video_num_frames=2)["frames"].shape[0] == 2
    assert stoker.open(with_decoder(tmp_path / "c", None))[0]["txt"] == b"caption 0"


def test_a_passed_option_overrides_dataset_yaml_even_at_its_default(tmp_path):
    prepare(tmp_path, SHARDS, CAPTIONS | {"image_decode": "rgb8"})
    assert stoker.open(tmp_path)[0]["image"].shape == (32, 48, 3)
    assert stoker.open(tmp_path, image_decode="torchrgb")[0]["image"].shape == (3, 32, 48)
    assert "explicit" not in stoker.open(tmp_path).config()["source"]["options"]


@pytest.mark.parametrize(
    ("decoder", "message"),
    [
        ({"__module__": "mine", "__class__": "SampleDecoder"}, "never imported"),
        ({"__module__": "megatron.energon", "__function__": "f"}, "never imported"),
        ({"guess_content": True}, "guess_content"),
        ({"av_decode": "pyav"}, "video_decode="),
    ],
)
def test_an_unsupported_decoder_entry_is_refused(tmp_path, decoder, message):
    with pytest.raises(stoker.StokerError, match=message):
        stoker.open(with_decoder(tmp_path, decoder))
    assert stoker.open(tmp_path, auto_decode=False)[0]["txt"] == b"caption 0"


@pytest.fixture
def profiles(tmp_path, s3, monkeypatch):
    """A folder and a bucket that both hold the dataset `coco` and a metadataset beside it."""
    optional("multistorageclient")
    prepare(tmp_path / "disk/coco", SHARDS)
    metadataset(tmp_path / "disk/relative.yaml", train={"path": "coco"})
    metadataset(tmp_path / "disk/local.yaml", train={"path": "msc://disk/coco"})
    base = s3.upload(tmp_path / "disk").removeprefix("s3://")
    keys = {"access_key": KEY, "secret_key": "${TEST_SECRET}"}
    bucket = {
        "storage_provider": {"type": "s3", "options": {"base_path": base, "endpoint_url": s3.url}},
        "credentials_provider": {"type": "S3Credentials", "options": keys},
    }
    disk = {"storage_provider": {"type": "file", "options": {"base_path": f"{tmp_path}/disk"}}}
    manifest = {"metadata_provider": {"type": "manifest", "options": {"manifest_path": "m"}}}
    config = {"profiles": {"bucket": bucket, "disk": disk, "listed": disk | manifest}}
    monkeypatch.setenv("MSC_CONFIG", str(write_yaml(tmp_path / "msc.yaml", config)))
    monkeypatch.setenv("TEST_SECRET", SECRET)
    monkeypatch.setenv("HOME", str(tmp_path))


def test_msc_urls_are_read_through_their_profiles(tmp_path, profiles):
    captions = [f"caption {n}" for n in range(3)]
    for url in ("msc://disk/coco", "msc://bucket/coco", "msc://bucket/relative.yaml"):
        assert stoker.open(url)["caption"] == captions
    assert stoker.open(f"msc://default{tmp_path}/disk/coco")["caption"] == captions
    both = [{"path": "msc://disk/coco"}, {"path": "msc://bucket/coco"}]
    mix = stoker.open(metadataset(tmp_path / "mix.yaml", train={"blend_epochized": both}))
    assert sorted(mix["caption"]) == sorted(captions * 2)
    assert SECRET not in str(stoker.open("msc://bucket/coco").config())


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("msc://bucket/local.yaml", "files on this machine"),
        ("msc://dusk/coco", "Did you mean 'disk'"),
        ("msc://listed/coco", "manifest"),
        (["msc://disk/coco/0.tar", "msc://bucket/coco/0.tar"], "separately"),
    ],
)
def test_msc_urls_that_cannot_be_read_say_why(profiles, source, message):
    with pytest.raises(stoker.StokerError, match=message):
        stoker.open(source)
