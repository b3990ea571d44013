"""Writes a tiny model's folder, and files of text, chats and preference pairs to train it on."""

import importlib
import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

TEMPLATE = (
    "{% for m in messages %}<start>{{ m.role }}\n{{ m.content }}<end>\n{% endfor %}"
    "{% if add_generation_prompt %}<start>assistant\n{% endif %}"
)


def write_model(folder, weights):
    """Writes a tokenizer of bytes with a chat template, and if asked, a random model for it."""
    special = ["<end>", "<start>"]
    tokens = [*special, *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokenizer = Tokenizer(models.BPE({token: n for n, token in enumerate(tokens)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(special)
    folder.mkdir(parents=True)
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<end>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(config | {"chat_template": TEMPLATE}))
    if weights:
        transformers = importlib.import_module("transformers")
        sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 1}
        config = transformers.LlamaConfig(vocab_size=len(tokens), num_hidden_layers=1, **sizes)
        transformers.LlamaForCausalLM(config).save_pretrained(folder)


def write_data(folder):
    def turn(role, content):
        return [{"role": role, "content": content}]

    sums = [(turn("user", f"What is {n} + {7**n}?"), n + 7**n) for n in range(24)]
    rows = {
        "code": [{"text": f"print({n})\n" * n} for n in range(1, 40)],
        "math": [{"text": f"{n} + {n} = {2 * n}. " * n} for n in range(1, 40)],
        "chats": [{"messages": [*ask, *turn("assistant", str(total))]} for ask, total in sums],
        "pairs": [
            {
                "prompt": ask,
                "chosen": turn("assistant", str(total)),
                "rejected": turn("assistant", "0"),
            }
            for ask, total in sums[:8]
        ],
    }
    for name, values in rows.items():
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in values))
    (folder / "web").mkdir()
    stories = ["Once upon a time. " * count for count in range(1, 60)]
    pq.write_table(pa.table({"text": stories}), folder / "web" / "0.parquet")
    np.random.default_rng(0).integers(258, size=9000, dtype="uint16").tofile(folder / "books.bin")
