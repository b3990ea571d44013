"""The "transformers" format and cumulative lengths, checked without any model."""

from collections import Counter
from itertools import pairwise

import numpy as np
import pytest
import torch

import stoker


def documents(seed, count=23, longest=12):
    """Returns lists of tokens, in which no token occurs twice and none is 0."""
    lengths = np.random.default_rng(seed).integers(1, longest, count)
    return [part.tolist() for part in np.split(np.arange(lengths.sum()) + 1, lengths.cumsum()[:-1])]


def predictions(batch):
    """Returns (input, target) for each term of a causal model's loss."""
    targets = batch.get("shift_labels", batch["labels"][:, 1:])
    inputs = batch["input_ids"][:, : targets.shape[1]]
    return list(
        zip(inputs[targets != -100].tolist(), targets[targets != -100].tolist(), strict=True)
    )


def as_lists(batch):
    return {name: torch.as_tensor(value).tolist() for name, value in batch.items()}


def test_lists_are_padded_and_other_fields_are_left_out():
    data = stoker.open({"input_ids": [[5, 6, 7], [8, 9], []], "url": ["a", "b", "c"]})
    expected = {
        "input_ids": [[5, 6, 7], [8, 9, 0], [0, 0, 0]],
        "labels": [[-100, 6, 7], [-100, 9, -100], [-100, -100, -100]],
        "attention_mask": [[1, 1, 1], [1, 1, 0], [0, 0, 0]],
        "use_cache": False,
    }
    for layout in ("list", "padded", "offsets"):
        decoded = data.decode(input_ids=stoker.Sequence(layout=layout))
        assert as_lists(decoded.with_format("transformers")[:]) == expected
    mapped = (
        data.select([0, 1]).with_format("transformers").map(lambda row: {"n": row["input_ids"]})
    )
    assert mapped[:]["labels"].tolist() == expected["labels"][:2]
    assert mapped[1]["input_ids"].tolist() == [[8, 9]]
    assert [row.tolist() for row in mapped["input_ids"]] == [[5, 6, 7], [8, 9]]


def test_a_pack_has_the_boundaries_that_each_kind_of_attention_reads():
    packs = stoker.open({"input_ids": [[1, 2, 3], [4, 5], [6, 7, 8]]}).pack("input_ids", 6)
    batch = packs.with_format("transformers")[:]
    assert as_lists(batch) == {
        "input_ids": [[1, 2, 3, 4, 5, 6], [7, 8, 0, 0, 0, 0]],
        "labels": [[-100, 2, 3, -100, 5, -100], [-100, 8, -100, -100, -100, -100]],
        "position_ids": [[0, 1, 2, 0, 1, 0], [0, 1, 0, 1, 2, 3]],
        "seq_idx": [[0, 0, 0, 1, 1, 2], [3, 3, 4, 4, 4, 4]],
        "cu_seq_lens_q": [0, 3, 5, 6, 8, 12],
        "cu_seq_lens_k": [0, 3, 5, 6, 8, 12],
        "max_length_q": 4,
        "max_length_k": 4,
        "use_cache": False,
    }
    assert batch["cu_seq_lens_q"].dtype == batch["seq_idx"].dtype == torch.int32
    assert batch["input_ids"].dtype == batch["labels"].dtype == torch.int64
    plain = packs.with_format("torch", cu_seqlens=True)[:]
    assert (plain["cu_seqlens"].tolist(), plain["max_seqlen"]) == ([0, 3, 5, 6, 8, 12], 4)
    for kept in (["segment_ids"], ["position_ids"], ["position_ids", "mask"]):
        fewer = packs.select_columns(["input_ids", *kept]).with_format("transformers")[:]
        assert fewer["labels"].tolist() == batch["labels"].tolist()


@pytest.mark.parametrize("options", [None, {"method": "best_fit"}, {"overlap": 1}])
@pytest.mark.parametrize("last", ["short", "pad"])
def test_an_epoch_on_three_ranks_predicts_each_next_token_of_a_document_once(options, last):
    rows = documents(seed=len(last))
    data = stoker.open({"input_ids": rows}).with_format("transformers")
    data = data if options is None else data.pack("input_ids", 13, **options)
    found = Counter()
    for rank in range(3):
        for batch in stoker.Loader(data, 3, shuffle=True, last=last, rank=rank, world_size=3):
            found.update(predictions(batch))
    assert found == Counter(pair for row in rows for pair in pairwise(row))


def test_the_last_token_of_an_overlapping_pack_is_only_a_target():
    packs = stoker.open({"input_ids": [[1, 2, 3], [4, 5, 6, 7, 8, 9]]})
    packs = stoker.blend([packs.pack("input_ids", 5, overlap=1)])
    batch = packs.with_format("transformers")[:]
    assert batch["input_ids"].tolist() == [[1, 2, 3, 4], [5, 6, 7, 8]]
    assert batch["shift_labels"].tolist() == [[2, 3, -100, 5], [6, 7, 8, 9]]
    assert batch["cu_seq_lens_q"].tolist() == [0, 3, 4, 8]
    assert packs.with_format("torch", cu_seqlens=True)[:]["cu_seqlens"].tolist() == [0, 3, 4, 8]


def test_a_replaced_row_has_no_labels_and_a_batch_without_labels_has_a_divisor():
    def fail_on_four(row):
        if row["input_ids"][0] == 4:
            raise ValueError("bad")
        return {}

    data = stoker.open({"input_ids": [[1, 2], [4, 5]]}).map(fail_on_four)
    good, replaced = stoker.Loader(data.with_format("transformers"), 1, on_error="replace")
    assert predictions(good) == [(1, 2)] and "num_items_in_batch" not in good
    assert predictions(replaced) == [] and replaced["num_items_in_batch"] == 1


def test_stored_labels_and_masks_are_respected():
    ids = np.array([[0, 0, 3, 4, 5]], np.uint16)
    for fields, expected in (
        ({"attention_mask": [[0, 0, 1, 1, 1]]}, [(3, 4), (4, 5)]),
        ({"labels": [[-100, -100, -100, 9, -100]]}, [(3, 9)]),
        ({"completion_mask": [[0, 0, 0, 0, 1]]}, [(4, 5)]),
    ):
        data = stoker.open({"input_ids": ids, **fields}).with_format("transformers")
        assert predictions(data[:]) == expected


def test_a_blend_may_have_sources_without_labels_or_without_packs():
    chats = stoker.open({"input_ids": [[1, 2, 3]], "labels": [[-100, -100, 3]]})
    text = stoker.open({"input_ids": [[4, 5], [6, 7]]}).pack("input_ids", 5)
    data = stoker.blend([chats, text]).with_format("transformers")
    for batch_size in (1, 2):
        found = [pair for batch in stoker.Loader(data, batch_size) for pair in predictions(batch)]
        assert sorted(found) == [(2, 3), (4, 5), (6, 7)]


def test_max_length_cuts_rows_and_keep_adds_fields():
    data = stoker.open({"input_ids": [[1, 2, 3]], "weight": [0.5], "pixel_values": np.ones((1, 2))})
    batch = data.with_format("transformers", max_length=2, keep="weight")[:]
    assert predictions(batch) == [(1, 2)] and batch["attention_mask"].shape == (1, 2)
    assert batch["weight"].tolist() == [0.5] and batch["pixel_values"].dtype == torch.float32


def test_pairs_are_stacked_with_the_chosen_rows_first():
    sides = {"chosen": [[1, 2, 3], [4, 5]], "rejected": [[1, 6], [4, 7]]}
    data = stoker.open({f"{side}_input_ids": rows for side, rows in sides.items()})
    (batch,) = stoker.Loader(data.with_format("transformers"), 3, last="pad")
    assert batch["input_ids"][[0, 1, 3, 4]].tolist() == [[1, 2, 3], [4, 5, 0], [1, 6, 0], [4, 7, 0]]
    assert predictions(batch) == [(1, 2), (2, 3), (4, 5), (1, 6), (4, 7)]


@pytest.mark.parametrize(
    ("fields", "options", "message"),
    [
        ({"tokens": [[1, 2]]}, {}, "needs a field named input_ids.*rename_columns"),
        ({"input_ids": ["text"]}, {}, "'input_ids' must hold a list of integers"),
        ({"input_ids": [[1], None]}, {}, "'input_ids' must hold a list of integers"),
        ({"input_ids": [[1.5]]}, {}, "'input_ids' must hold a list of integers"),
        ({"input_ids": [[1, 2]], "labels": [1]}, {}, "one label for each row"),
        ({"input_ids": [[1, 2]], "labels": [[1]]}, {}, "has 1 for 2 input_ids"),
        ({"input_ids": [[1, 2]]}, {"keep": ["wieght"]}, "wieght"),
        ({"input_ids": [[1, 2]]}, {"overlap": True}, "overlap"),
    ],
)
def test_unsuitable_data_is_refused(fields, options, message):
    with pytest.raises(ValueError, match=message):
        stoker.open(fields).with_format("transformers", **options)[:]


def test_a_batch_of_empty_documents_learns_nothing():
    data = stoker.open({"input_ids": [[], [], [1]], "labels": [[], [], [1]]})
    batch = data.with_format("transformers")[:2]
    assert batch["labels"].tolist() == [[-100]] * 2 and not batch["attention_mask"].any()
