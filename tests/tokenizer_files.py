"""Small tokenizers and chat templates that the tests build."""

import json
from functools import cache

from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers

from stoker.tokenizing.fast import PATTERNS

SPECIAL = ["<|endoftext|>", "<s>", "<|start|>", "<|end|>"]
SCRIPTS = [
    "The quick brown fox isn't here; WE'LL wait, they'd say.",
    "def f(x):\n\treturn x  +  1234567  # a/b\r\n\n\n    pass",
    "Съешь ещё этих булок. Ελληνικά και άλλα.",
    "今日は晴れです。한국어 문장. 你好世界 ๑๒๓ ภาษาไทย",
    "مرحبا بالعالم ١٢٣ שלום नमस्ते दुनिया",
    "cafe\u0301 naïve ﬁn Ⅷ ½ 👩‍💻🇸🇪 \u00a0\u3000\u2028\x85\x1c\u200b\x00",
    "user assistant system tool",
]
CHATML = (
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}"
    "{% for call in m.tool_calls %}{{ call.function | tojson }}{% endfor %}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)
KINDS = ["gpt2", "digits", *PATTERNS]


@cache
def _trained(kind, complete):
    tokenizer = Tokenizer(models.BPE())
    bytes_only = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    words = pre_tokenizers.ByteLevel(add_prefix_space=False)
    # Training without a pattern gives merges across words, so that a wrong split shows.
    tokenizer.pre_tokenizer, tokenizer.decoder = bytes_only, decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=700,
        special_tokens=SPECIAL,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet() if complete else [],
        max_token_length=6,
        show_progress=False,
    )
    tokenizer.train_from_iterator([*SCRIPTS, "      \n\n\n\n 11111 aaaaa !!!! 's'S"], trainer)
    if kind == "gpt2":
        tokenizer.pre_tokenizer = words
    elif kind == "digits":
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Digits(True), words])
    else:
        split = pre_tokenizers.Split(Regex(PATTERNS[kind]), "isolated")
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence([split, bytes_only])
    if kind == "qwen2":
        tokenizer.normalizer = normalizers.NFC()
    tokenizer.model.ignore_merges = kind == "llama3"
    return tokenizer.to_str()


def byte_level(kind="gpt2", complete=True):
    """A new byte-level BPE tokenizer. An incomplete one has no tokens for some bytes."""
    return Tokenizer.from_str(_trained(kind, complete))


def write_folder(folder, tokenizer=None, **config):
    folder.mkdir(exist_ok=True)
    (tokenizer or byte_level()).save(str(folder / "tokenizer.json"))
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<|end|>", **config}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return folder


def ids_of(data, field="input_ids"):
    return [row[field].tolist() for row in data]


def learnt(tokenizer, row, prefix=""):
    """The text of each run of labelled tokens."""
    ids, labels = row[prefix + "input_ids"].tolist(), row[prefix + "labels"].tolist()
    runs = [[]]
    for token, label in zip(ids, labels, strict=True):
        assert label in (token, -100)
        runs.append([]) if label == -100 else runs[-1].append(token)
    return [tokenizer.decode(run, skip_special_tokens=False) for run in runs if run]


def user(content):
    return {"role": "user", "content": content}


def assistant(content, **more):
    return {"role": "assistant", "content": content, **more}
