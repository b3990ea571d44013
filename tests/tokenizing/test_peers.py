"""Compares ids and labels with those of transformers, on published tokenizers."""

import json
import re
from pathlib import Path

import pytest
from tokenizer_files import (
    CHATML,
    SCRIPTS,
    assistant,
    byte_level,
    ids_of,
    learnt,
    user,
    write_folder,
)

import stoker
from stoker.tokenizing.chat import ChatTemplate
from stoker.tokenizing.pretrained import download, read_folder
from stoker.tokenizing.tokenizer import load_tokenizer

pytestmark = pytest.mark.peer

GPT2, SMOL = "openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"
MODELS = {
    GPT2: "fastokens",
    SMOL: "fastokens",
    "FacebookAI/roberta-base": "fastokens",
    "FacebookAI/xlm-roberta-base": "tokenizers",
    "google-bert/bert-base-uncased": "tokenizers",
    "google-t5/t5-small": "tokenizers",
}
TEXTS = [*SCRIPTS, "", " ", "a  1\n  22", "\4 x", " " * 5000 + "x", "9" * 5000, "word " * 3000]


def auto(name):
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(name)


@pytest.mark.parametrize("name", MODELS)
def test_ids_equal_those_of_transformers(name, tmp_path):
    reference = auto(name)
    texts = [*TEXTS, *(f"a {token} b{token}{token}" for token in reference.all_special_tokens)]
    expected = [reference.encode(text) for text in texts]
    reference.save_pretrained(tmp_path)
    hashes = set()
    for form in name, reference, reference.backend_tokenizer, tmp_path / "tokenizer.json":
        data = stoker.open({"text": texts}).tokenize(form)
        assert ids_of(data) == expected
        assert data._node.tokenizer.encoder.backend == MODELS[name]
        assert data._node.tokenizer.encoder.vocabulary_size == len(reference)
        hashes.add(data._node.tokenizer.digest)
    assert len(hashes) == 1


def test_every_character_gives_the_reference_ids():
    points = [*range(0xD800), *range(0xE000, 0x20000), *range(0x20000, 0x110000, 97)]
    texts = [
        "".join(f"{chr(p)}'s" for p in points[n : n + 500]) for n in range(0, len(points), 500)
    ]
    source = stoker.open({"text": texts})
    for tokenizer in GPT2, *map(byte_level, ["digits", "qwen2", "llama3", "o200k"]):
        plain = source.tokenize(tokenizer, backend="tokenizers")
        assert ids_of(source.tokenize(tokenizer)) == ids_of(plain)


@pytest.mark.parametrize("name", [GPT2, SMOL])
def test_common_models_load_without_transformers(name):
    assert read_folder(download(name, None)).named_tokens == auto(name).special_tokens_map


@pytest.mark.parametrize(
    ("kind", "model_type", "config", "is_direct"),
    [
        ("llama3", "llama", {}, True),
        ("digits", "gpt2", {}, True),
        ("digits", "llama", {"tokenizer_class": "GPT2Tokenizer"}, True),
        ("gpt2", "gptj", {"tokenizer_class": "GPT2TokenizerFast"}, True),
        ("gpt2", "gpt_neo", {"tokenizer_class": "GPT2Tokenizer"}, True),
        ("qwen2", "qwen2", {"tokenizer_class": "Qwen2Tokenizer"}, True),
        ("qwen2", "qwen3", {"tokenizer_class": "Qwen2Tokenizer"}, True),
        ("llama3", "qwen2", {}, False),
        ("gpt2", "gpt2", {"tokenizer_class": "GPT2Tokenizer", "add_prefix_space": True}, False),
        ("gpt2", "llama", {"pad_token": "fox", "split_special_tokens": True}, False),
    ],
)
def test_folders_load_as_in_transformers(tmp_path, kind, model_type, config, is_direct):
    write_folder(tmp_path, byte_level(kind), **config)
    (tmp_path / "config.json").write_text(json.dumps({"model_type": model_type}))
    reference, texts = auto(tmp_path), [*TEXTS, "a<|end|> <s>"]
    assert (read_folder(tmp_path) is not None) == is_direct
    data = stoker.open({"text": texts}).tokenize(tmp_path)
    assert ids_of(data) == [reference.encode(text) for text in texts]
    assert data._node.tokenizer.digest == load_tokenizer(reference).digest


def test_a_folders_own_code_is_not_run(tmp_path):
    write_folder(tmp_path, tokenizer_class="Own", auto_map={"AutoTokenizer": ["own.Own", None]})
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    with pytest.raises(ValueError, match="never runs a model's own code"):
        load_tokenizer(tmp_path)
    assert not (tmp_path / "ran").exists()


def test_a_tokenizer_written_in_python():
    from transformers import ByT5Tokenizer

    reference = ByT5Tokenizer()
    data = stoker.open({"text": SCRIPTS}).tokenize(reference)
    assert ids_of(data) == [reference.encode(text) for text in SCRIPTS]


@pytest.mark.parametrize("name", [SMOL, "google-t5/t5-small"])
def test_chats_equal_those_of_transformers(name):
    reference = auto(name)
    marked = CHATML.replace(
        "{{ m.content }}",
        "{% if m.role == 'assistant' %}{% generation %}{{ m.content }}{% endgeneration %}"
        "{% else %}{{ m.content }}{% endif %}",
    )
    chats = [
        [user(text), assistant(text[:40] + "."), user("?"), assistant("No")] for text in SCRIPTS
    ]
    data = stoker.open({"messages": chats}).tokenize(name, "messages", template=marked)
    for chat, row in zip(chats, data, strict=True):
        expected = reference.apply_chat_template(
            chat, chat_template=marked, return_dict=True, return_assistant_tokens_mask=True
        )
        assert row["input_ids"].tolist() == expected["input_ids"]
        assert (row["labels"] != -100).tolist() == list(map(bool, expected["assistant_masks"]))


def test_a_published_template_without_marks():
    reference = auto(SMOL)
    chats = [[user(text), assistant(text), user("?"), assistant("No")] for text in SCRIPTS]
    data = stoker.open({"messages": chats}).tokenize(SMOL, "messages")
    for chat, row in zip(chats, data, strict=True):
        assert row["input_ids"].tolist() == reference.apply_chat_template(chat)["input_ids"]
        answers = [chat[1]["content"] + "<|im_end|>", "No<|im_end|>"]
        assert learnt(reference.backend_tokenizer, row) == answers


def test_the_templates_that_trl_collects():
    from transformers.utils.chat_template_utils import render_jinja_template

    folder = Path(pytest.importorskip("trl").__file__).with_name("chat_templates")
    chat = [user("USER1"), assistant("ANSWER1"), user("USER2"), assistant("ANSWER2")]
    tokens, compared = {"bos_token": "<s>", "eos_token": "</s>"}, 0
    for path in sorted(folder.glob("*.jinja")):
        if re.search(r"_v\d|_training", path.stem):
            continue  # These are variants of the others.
        source = path.read_text()
        try:
            (expected,), _ = render_jinja_template([chat], chat_template=source, **tokens)
        except Exception:
            continue  # Some accept only content that is a list of parts.
        text, spans = ChatTemplate(source, tokens, ("</s>",)).apply(chat, None, 0)
        # A template that reads only lists of parts leaves text out, unless it is converted.
        assert "USER2" in text, path.name
        assert text == expected or "USER2" not in expected or "strftime_now" in source, path.name
        labelled = "".join(text[start:stop] for start, stop in spans)
        assert re.findall(r"USER\d|ANSWER\d", labelled) == re.findall(r"ANSWER\d", text), path.name
        compared += 1
    assert compared > 10
