import json
import pickle
import random
import shutil
import sys
from unittest.mock import Mock

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tiktoken
from tokenizer_files import KINDS, SCRIPTS, SPECIAL, byte_level, ids_of, learnt, write_folder
from tokenizers import AddedToken, Tokenizer, models, normalizers, pre_tokenizers, processors

import stoker
from stoker.tokenizing import fast
from stoker.tokenizing.json_encoder import json_encoder
from stoker.tokenizing.pretrained import read_folder
from stoker.tokenizing.tokenizer import load_tokenizer

from support import optional, run_python


def awkward_texts():
    draw = random.Random(0)
    spaces = " \t\n\r\x0b\x0c\x1c\x85\xa0\u180e\u200b\u2028\u3000"
    parts = [*spaces, *"'sS\u017f\u212adm019./!é中\u0301\u0323\0\4😀", "  ", "'ll", "'RE", " the"]
    parts += [*SPECIAL, "<|end", "<mask>", "word"]
    texts = ["".join(draw.choices(parts, k=draw.randrange(20))) for _ in range(400)]
    texts += [character * 3001 + end for character in " \na1!中" for end in ("", "x")]
    points = [point for point in range(0, 0x20000, 61) if not 0xD800 <= point < 0xE000]
    return [*SCRIPTS, *texts, "".join(f"{chr(point)}'s" for point in points)]


def reference_ids(tokenizer, texts):
    return [tokenizer.encode(text).ids for text in texts]


def words():
    tokenizer = Tokenizer(models.WordLevel({"[CLS]": 0, "[SEP]": 1, "red": 2, "fox": 3}))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.post_processor = processors.BertProcessing(("[SEP]", 1), ("[CLS]", 0))
    return tokenizer


@pytest.mark.parametrize(("kind", "complete"), [*((kind, True) for kind in KINDS), ("gpt2", False)])
def test_the_fast_backend_gives_the_reference_ids(kind, complete):
    optional("fastokens")
    tokenizer, texts = byte_level(kind, complete), awkward_texts()
    tokenizer.add_tokens([AddedToken("<mask>", lstrip=True), AddedToken("word", single_word=True)])
    data = stoker.open({"text": texts}).tokenize(tokenizer)
    assert data._node.tokenizer.encoder.backend == "fastokens"
    assert ids_of(data) == reference_ids(tokenizer, texts)


def test_other_kinds_use_the_reference_library():
    lowered = byte_level()
    lowered.normalizer = normalizers.Lowercase()
    for tokenizer, backend in [(lowered, "auto"), (byte_level(), "tokenizers")]:
        data = stoker.open({"text": SCRIPTS}).tokenize(tokenizer, backend=backend)
        assert data._node.tokenizer.encoder.backend == "tokenizers"
        assert ids_of(data) == reference_ids(tokenizer, SCRIPTS)
    optional("fastokens")
    with pytest.raises(ValueError, match="fastokens cannot run this tokenizer"):
        load_tokenizer(words(), "fastokens")


@pytest.mark.parametrize("backend", ["auto", "tokenizers"])
@pytest.mark.parametrize(
    "processor",
    [
        processors.RobertaProcessing(("<|end|>", 3), ("<s>", 1)),
        processors.TemplateProcessing("<s> <s> $A", special_tokens=[("<s>", 1)]),
        processors.TemplateProcessing("$A <s>", special_tokens=[("<s>", 1)]),
    ],
)
def test_special_tokens_are_added_but_nothing_is_cut_or_padded(processor, backend):
    tokenizer, texts = byte_level(), ["", "", *SCRIPTS, ""]
    tokenizer.post_processor = processor
    expected = reference_ids(tokenizer, texts)
    tokenizer.enable_truncation(5)
    tokenizer.enable_padding(length=99)
    data = stoker.open({"text": texts}).tokenize(tokenizer, backend=backend)
    assert ids_of(data) == expected
    assert data[2]["input_ids"].dtype == np.int32
    assert tokenizer.truncation and tokenizer.post_processor


def test_special_tokens_can_be_split():
    tokenizer = byte_level()
    whole = load_tokenizer(tokenizer).digest
    tokenizer.encode_special_tokens = True
    data = stoker.open({"text": ["a<|end|>"]}).tokenize(tokenizer)
    assert ids_of(data) == reference_ids(tokenizer, ["a<|end|>"]) and 3 not in data[0]["input_ids"]
    assert data._node.tokenizer.digest != whole


@pytest.mark.parametrize("is_free_threaded", [False, True])
def test_missing_fastokens_is_reported_only_where_it_has_a_wheel(
    is_free_threaded, monkeypatch, caplog
):
    monkeypatch.setitem(sys.modules, "fastokens", None)
    monkeypatch.setattr(fast, "sysconfig", Mock(get_config_var=lambda _: is_free_threaded))
    json_encoder.cache_clear()
    data = stoker.open({"text": SCRIPTS}).tokenize(byte_level())
    json_encoder.cache_clear()
    assert ids_of(data) == reference_ids(byte_level(), SCRIPTS)
    assert ("fastokens cannot be used" in caplog.text) != is_free_threaded


def test_a_mismatch_at_run_time_is_never_skipped(monkeypatch):
    optional("fastokens")
    json_encoder.cache_clear()
    data = stoker.open({"text": ["red fox"]}).tokenize(byte_level())
    monkeypatch.setattr(fast.FastTokenizer, "_reference_ids", lambda self, text: [])
    with pytest.raises(ValueError, match='Pass backend="tokenizers"'):
        list(stoker.Loader(data, 1, on_error="skip"))
    json_encoder.cache_clear()
    assert load_tokenizer(byte_level()).encoder.backend == "tokenizers"
    json_encoder.cache_clear()


def test_the_hash_depends_on_the_tokenizer_and_not_on_its_form(tmp_path):
    tokenizer = byte_level()
    folder = write_folder(tmp_path / "model")
    old = json.loads(tokenizer.to_str())
    old["model"]["merges"] = [" ".join(pair) for pair in old["model"]["merges"]]
    old["model"]["vocab"] = dict(reversed(old["model"]["vocab"].items()))
    old["model"]["end_of_word_suffix"] = ""
    del old["model"]["type"], old["model"]["ignore_merges"], old["pre_tokenizer"]["use_regex"]
    (tmp_path / "old.json").write_text(json.dumps(old), "utf-8-sig")
    forms = [tokenizer, folder, str(folder), folder / "tokenizer.json", tmp_path / "old.json"]
    hashes = {load_tokenizer(form).digest for form in forms}
    assert hashes == {load_tokenizer(tokenizer, "tokenizers").digest}
    tokenizer.add_tokens(["new"])
    others = [tokenizer, byte_level("digits"), byte_level(complete=False)]
    assert len(hashes | {load_tokenizer(other).digest for other in others}) == 4


def test_the_hash_never_changes():
    # Saved states hold it.
    assert load_tokenizer(words()).digest == "8097f7a8f47eb885299491c7bd7c3ee2"


def test_a_state_from_another_tokenizer_is_refused(tmp_path):
    texts = stoker.open({"text": SCRIPTS})
    state = stoker.Loader(texts.tokenize(byte_level()), 2).state_dict()
    stoker.Loader(texts.tokenize(write_folder(tmp_path)), 2).load_state_dict(state)
    with pytest.raises(stoker.StateError, match="another tokenizer"):
        stoker.Loader(texts.tokenize(byte_level("digits")), 2).load_state_dict(state)


def test_a_pickle_needs_no_files(tmp_path):
    data = stoker.open({"text": SCRIPTS}).tokenize(write_folder(tmp_path / "model"))
    shutil.rmtree(tmp_path / "model")
    json_encoder.cache_clear()
    assert ids_of(pickle.loads(pickle.dumps(data))) == reference_ids(byte_level(), SCRIPTS)


def test_the_users_own_tokenizers_are_left_alone_and_a_fork_does_not_hang(tmp_path):
    for kind in KINDS:
        byte_level(kind).save(str(tmp_path / f"{kind}.json"))
    code = """
        import os, pathlib, signal, sys, psutil, stoker
        texts = stoker.open({"text": ["one 22 three " * 500, "four"]})
        paths = sorted(pathlib.Path(sys.argv[1]).iterdir())
        texts[:]
        os.environ["TOKENIZERS_PARALLELISM"] = "false"  # Only fastokens may then start threads.
        threads = psutil.Process().num_threads()
        sets = [texts.tokenize(path) for path in paths]
        read = lambda: [[ids.sum() for ids in data["input_ids"]] for data in sets]
        read()
        assert psutil.Process().num_threads() == threads and "transformers" not in sys.modules
        del os.environ["TOKENIZERS_PARALLELISM"]
        sets.append(texts.tokenize(paths[0], backend="tokenizers"))
        expected = read()
        assert "TOKENIZERS_PARALLELISM" not in os.environ
        if not os.fork():
            signal.alarm(60)
            os._exit(read() != expected)
        assert os.wait()[1] == 0
    """
    run_python(code, tmp_path)


def test_tiktoken():
    ranks = {bytes([byte]): byte for byte in range(256)} | {
        b"fo": 256,
        b"fox": 257,
        b"\xc3\xa9": 258,
    }
    encoding = tiktoken.Encoding(
        "small", pat_str=r" ?\w+|\s|\S", mergeable_ranks=ranks, special_tokens={"<|end|>": 300}
    )
    texts = [*SCRIPTS, "", "fox<|end|>"]
    data = pickle.loads(pickle.dumps(stoker.open({"text": texts}).tokenize(encoding)))
    assert ids_of(data) == [encoding.encode(text, allowed_special="all") for text in texts]
    assert data._node.tokenizer.encoder.vocabulary_size == 301
    pair = stoker.open({"q": ["é中"], "text": ["fox"]}).tokenize(encoding, prompt="q")
    assert pair[0]["labels"].tolist() == [-100] * 4 + [257]


def test_each_bad_document_is_one_bad_sample(tmp_path):
    values = [b"red fox", None, b"\xff", b"red wolf", b"fox"]
    pq.write_table(pa.table({"text": values, "n": range(5)}), tmp_path / "a.parquet")
    stored = stoker.open(tmp_path / "a.parquet")
    for data in stored.tokenize(words()), stored.decode(text=stoker.Text()).tokenize(words()):
        for row, reason in [(1, "it is null"), (2, "not UTF-8"), (3, "the tokenizer failed")]:
            with pytest.raises(stoker.DataError, match=rf"a.parquet, row {row}.*'text': {reason}"):
                data[row]
        (batch,) = stoker.Loader(data, 5, on_error="skip")
        assert batch["n"].tolist() == [0, 4]
        assert [ids.tolist() for ids in batch["input_ids"]] == [[0, 2, 3, 1], [0, 3, 1]]


def test_half_a_surrogate_pair_is_a_bad_sample():
    texts = stoker.open({"n": [0, 1]}).map(lambda row: {"text": ["fox", "a\ud83d"][row["n"]]})
    data = texts.tokenize(byte_level())
    assert data[0]["input_ids"].tolist() == byte_level().encode("fox").ids
    with pytest.raises(stoker.DataError, match="half of a surrogate pair"):
        data[:]


def test_threads_keep_the_order_of_many_documents():
    texts = [f"{n} " + SCRIPTS[n % 7] * (n % 40) for n in range(80)]
    data = stoker.open({"text": texts}).tokenize(byte_level(), backend="tokenizers")
    (batch,) = stoker.Loader(data, 80, threads=3)
    assert [ids.tolist() for ids in batch["input_ids"]] == reference_ids(byte_level(), texts)


def test_fields_around_the_tokens():
    source = stoker.open({"a": [1, 2], "text": ["red", "red fox"], "b": [3, 4]})
    data = source.tokenize(words())
    assert list(data.features) == list(data[0]) == ["a", "input_ids", "b"]
    assert data["b"].tolist() == [3, 4] and len(data[[]]["input_ids"]) == 0
    padded = data.decode(input_ids=stoker.Sequence(layout="padded", pad=9))["input_ids"]
    assert padded["values"].tolist() == [[0, 2, 1, 9], [0, 2, 3, 1]]
    assert json.loads(json.dumps(data.config()))["views"][0]["columns"] == ["text"]
    with pytest.raises(KeyError, match="Unknown field 'text'"):
        data["text"]


def test_completions_learn_only_what_follows_the_prompt():
    tokenizer = byte_level()
    tokenizer.post_processor = processors.RobertaProcessing(("<|end|>", 3), ("<s>", 1))
    rows = {"prompt": ["Съешь ещё: "], "chosen": ["fox"], "rejected": ["\n1"]}
    (row,) = stoker.open(rows).tokenize(tokenizer, ["chosen", "rejected"], prompt="prompt")
    assert list(row) == [
        "chosen_input_ids",
        "chosen_labels",
        "rejected_input_ids",
        "rejected_labels",
    ]
    assert row["chosen_input_ids"].tolist() == tokenizer.encode("Съешь ещё: fox").ids
    assert [text.strip() for text in learnt(tokenizer, row, "chosen_")] == ["fox<|end|>"]


@pytest.mark.parametrize(
    "config",
    [
        {"pad_token": "<new>"},
        {"additional_special_tokens": ["<new>"]},
        {"split_special_tokens": True},
        {"tokenizer_class": "LlamaTokenizer"},
        {"tokenizer_class": "GPT2Tokenizer", "add_prefix_space": True},
        {"auto_map": {"AutoTokenizer": ["own.Tokenizer", None]}},
        {"added_tokens_decoder": {"0": {"content": "<|endoftext|>", "lstrip": True}}},
    ],
)
def test_settings_that_change_the_ids_are_left_to_transformers(tmp_path, config):
    assert read_folder(write_folder(tmp_path)) is not None
    assert read_folder(write_folder(tmp_path, **config)) is None


def test_mistakes_are_named(tmp_path):
    data = stoker.open({"text": ["a"], "n": [1], "ids": [[1]], "input_ids": [[1]]})
    dropout = byte_level()
    dropout.model.dropout = 0.1
    (tmp_path / "config.json").write_text("{}")
    for tokenizer, options, message in [
        (5, {}, "not int"),
        (dropout, {}, "BPE dropout"),
        (tmp_path / "config.json", {}, "not a valid tokenizer.json"),
        (words(), {"backend": "fast"}, "Did you mean 'fastokens'"),
        (words(), {"column": "n"}, "neither text nor a list of messages"),
        (words(), {"column": "ids"}, "neither text nor a list of messages"),
        (words(), {"template": "{{ 1 }}"}, "are for chats"),
        (words(), {}, "There is a field 'input_ids' already"),
    ]:
        with pytest.raises(ValueError, match=message):
            data.tokenize(tokenizer, **options)
    with pytest.raises(FileNotFoundError, match="There is no tokenizer at"):
        data.tokenize("missing/tokenizer.json")


def test_a_release_of_tokenizers_with_another_interface_is_refused(monkeypatch):
    tokenizer = Tokenizer(models.WordLevel({"unused": 0, "elsewhere": 1}, "unused"))
    monkeypatch.setattr("tokenizers.__version__", "1.0.1")
    with pytest.raises(ImportError, match=r"tokenizers 1\.0\.1 .* 'tokenize' extra"):
        stoker.open({"text": ["a"]}).tokenize(tokenizer)
