import pytest

import stoker
from stoker.errors import OptionError, SplitError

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
GERMAN = ["data_files: de/*.jsonl", "data_files: ['./de/**/*']", "data_dir: de"]


def repository(folder, card, *names):
    (folder / "README.md").write_text(card)
    for name in names:
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(f'{{"file": "{name}"}}\n')
    return folder


@pytest.mark.parametrize("german", GERMAN)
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


def test_the_card_knows_splits_of_any_name(tmp_path):
    repository(tmp_path, CARD.format(""), "en/train-0.jsonl", "en/extra-0.jsonl")
    with pytest.raises(SplitError, match="train, unsupervised"):
        stoker.open(tmp_path)
    assert stoker.open(tmp_path, split="train")["file"] == ["en/train-0.jsonl"]


@pytest.mark.parametrize("card", ["# configs: x", "---\nconfigs: [a, b]\n---", "---\nconfigs: {"])
def test_other_readmes_change_nothing(tmp_path, card):
    assert len(stoker.open(repository(tmp_path, card, "a/0.jsonl", "b/0.jsonl"))) == 2
