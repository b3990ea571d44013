import pytest

import stoker
from stoker.errors import OptionError, SourceNotFoundError, SplitError

from support import picture

CARD = """---
license: mit
configs:
- config_name: en
  default: true
  data_files:
  - split: train
    path: en/train-*
  - split: unsupervised
    path: [en/extra-*]
{}
tags: [a]
---
# Words
"""
GERMAN_CONFIGS = ["data_files: de/*.jsonl", "data_files: ['./de/**/*']", "data_dir: de"]


def repository(folder, card, *names):
    (folder / "README.md").write_text(card)
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(f'{{"file": "{name}"}}\n')
    return folder


@pytest.mark.parametrize("german", GERMAN_CONFIGS)
@pytest.mark.parametrize("end", ["\n", "\r\n"])
def test_several_configurations_are_not_merged(tmp_path, german, end):
    card = CARD.format(f"- config_name: de\n  {german}").replace("\n", end)
    repository(tmp_path, card, "en/train-0.jsonl")
    assert stoker.open(tmp_path)["file"] == ["en/train-0.jsonl"]
    repository(tmp_path, card, "de/train-0.jsonl")
    with pytest.raises(OptionError, match=r"configurations en \(en/train-\*\), de \("):
        stoker.open(tmp_path, split="train")
    assert len(stoker.open(tmp_path / "de")) == 1
    assert len(stoker.open(tmp_path / "*" / "train-*")) == 2


def test_a_card_can_give_a_split_any_name(tmp_path):
    repository(tmp_path, CARD.format(""), "en/train-0.jsonl", "en/extra-0.jsonl")
    with pytest.raises(SplitError, match="train, unsupervised"):
        stoker.open(tmp_path)
    assert stoker.open(tmp_path, split="train")["file"] == ["en/train-0.jsonl"]


@pytest.mark.parametrize("card", ["# configs: x", "---\nconfigs: [a, b]\n---", "---\nconfigs: {"])
def test_a_readme_that_is_not_a_valid_card_is_ignored(tmp_path, card):
    assert len(stoker.open(repository(tmp_path, card, "a/0.jsonl", "b/0.jsonl"))) == 2


def card_of(data_files):
    return f"---\nconfigs:\n- config_name: default\n  data_files: {data_files}\n---\n"


NAMES = ["a.jsonl", "new/b.jsonl", "new/deep/b2.jsonl", "new/deep/c.jsonl", "old/b.jsonl"]


@pytest.mark.parametrize(
    ("pattern", "numbers"),
    [
        ("*.jsonl", [0]),
        ("new/*", [1]),
        ("./new/**", [1, 2, 3]),
        ("new", [1, 2, 3]),
        ("**/b*", [1, 2, 4]),
        ("**.jsonl", [0, 1, 2, 3, 4]),
        ("*/[bc].jsonl", [1, 4]),
    ],
)
def test_only_the_files_that_the_card_lists_are_read(tmp_path, pattern, numbers):
    repository(tmp_path, card_of(repr(pattern)), *NAMES)
    for split in (None, "train", "all"):
        assert stoker.open(tmp_path, split=split)["file"] == [NAMES[n] for n in numbers]


def test_the_card_overrides_detection_by_name_and_size(tmp_path):
    splits = "[{split: train, path: [fit.jsonl, val.jsonl]}, {split: check, path: train-x.jsonl}]"
    repository(tmp_path, card_of(splits), "fit.jsonl", "val.jsonl", "train-x.jsonl")
    (tmp_path / "notes.txt").write_text("long\n" * 999)
    assert stoker.open(tmp_path, split="train")["file"] == ["fit.jsonl", "val.jsonl"]
    assert stoker.open(tmp_path, split="check")["file"] == ["train-x.jsonl"]
    assert stoker.open(tmp_path, split="val")["file"] == ["val.jsonl"]
    assert len(stoker.open(tmp_path, format="text")) == 999
    (tmp_path / "val.jsonl").unlink()
    with pytest.raises(SourceNotFoundError, match=r"No file matches val.jsonl.*README"):
        stoker.open(tmp_path, split="train")
    assert len(stoker.open(tmp_path, split="check")) == 1


def test_splits_come_from_file_names_if_the_card_has_none(tmp_path):
    repository(tmp_path, card_of("'*.jsonl'"), "train.jsonl", "test.jsonl", "old/train.jsonl")
    with pytest.raises(SplitError, match="test, train"):
        stoker.open(tmp_path)
    assert stoker.open(tmp_path, split="train")["file"] == ["train.jsonl"]


def test_split_folders_named_by_a_card_are_not_classes(tmp_path):
    repository(tmp_path, card_of("[{split: train, path: fit/**}, {split: test, path: spare/**}]"))
    for name in ("fit/ant", "fit/bee", "spare/bee", "drafts/a"):
        (tmp_path / name).mkdir(parents=True)
        (tmp_path / name / "0.jpg").write_bytes(picture())
    test = stoker.open(tmp_path, split="test")
    assert (test.features["label"].names, test["label"].tolist()) == (("ant", "bee"), [1])
