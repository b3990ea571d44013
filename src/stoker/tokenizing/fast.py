"""Runs a byte-level BPE tokenizer with `fastokens`, and checks it against `tokenizers`."""

from __future__ import annotations

import json
import os
import sysconfig
from collections.abc import Mapping, Sequence
from importlib.util import find_spec
from typing import Any

import numpy as np

from stoker.columns import Ragged, concat
from stoker.errors import OptionError, require
from stoker.tokenizing.encoder import is_text_error

_CONTRACTIONS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
# The patterns that split text into words, for which the tests compare the two libraries.
PATTERNS = {
    "qwen2": rf"{_CONTRACTIONS}|{_LEAD}\p{{L}}+|\p{{N}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{_SPACES}",
    "llama3": (
        rf"{_CONTRACTIONS}|{_LEAD}\p{{L}}+|\p{{N}}{{1,3}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{_SPACES}"
    ),
    "o200k": (
        rf"{_LEAD}{_UPPER}*{_LOWER}+{_CONTRACTIONS}?|{_LEAD}{_UPPER}+{_LOWER}*{_CONTRACTIONS}?"
        rf"|\p{{N}}{{1,3}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"
    ),
}
# After every so many characters, one excerpt is checked. That costs about 3% of the time.
_CHECK_INTERVAL = 1 << 20
_CHECK_CHARACTERS = 512


def pre_tokenizer_kind(step: Mapping[str, Any] | None) -> str | None:
    """Names a byte-level pre-tokenizer: "gpt2", "digits", or a key of `PATTERNS`."""
    match step:
        case {"type": "ByteLevel", "add_prefix_space": False, **options}:
            return "gpt2" if options.get("use_regex", True) else None
        case {"type": "Sequence", "pretokenizers": [{"type": "Digits"}, last]}:
            return "digits" if pre_tokenizer_kind(last) == "gpt2" else None
        case {
            "type": "Sequence",
            "pretokenizers": [
                {"pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False},
                {"type": "ByteLevel", "add_prefix_space": False, "use_regex": False},
            ],
        }:
            return next((name for name, known in PATTERNS.items() if known == pattern), None)
    return None


def is_plain_byte_level(spec: Mapping[str, Any]) -> bool:
    """Whether a tokenizer.json is of a kind on which the tests show that `fastokens` is exact."""
    model = spec["model"]
    return (
        "merges" in model
        and not model.get("continuing_subword_prefix")
        and not model.get("end_of_word_suffix")
        and not model.get("unk_token")
        and not model.get("byte_fallback")
        and spec.get("normalizer") in (None, {"type": "NFC"})
        and pre_tokenizer_kind(spec.get("pre_tokenizer")) is not None
    )


def expects_fastokens() -> bool:
    """Whether to try `fastokens`. Free-threaded Python has no wheel of it, so may do without."""
    return not sysconfig.get_config_var("Py_GIL_DISABLED") or find_spec("fastokens") is not None


def load_fastokens(serialized: str, spec: Mapping[str, Any]) -> Any:
    """Loads a tokenizer.json, given both as text and parsed, into `fastokens`."""
    # The loader's threads share the work. The library's own would spin, competing with them.
    os.environ.setdefault("FASTOKENS_BPE_THREADS", "1")
    if (spec.get("post_processor") or {}).get("type") in ("BertProcessing", "RobertaProcessing"):
        serialized = json.dumps({**spec, "post_processor": None})  # It does not know these.
    fast = require("fastokens", "tokenize").Tokenizer.from_json_str(serialized)
    fast.no_truncation()
    fast.no_padding()
    return fast


class FastTokenizer:
    """Gives the ids of a `tokenizers.Tokenizer`, many times faster."""

    def __init__(self, fast: Any, reference: Any) -> None:
        self._fast = fast
        self._reference = reference
        self._split_special: bool = reference.encode_special_tokens
        # Threads may lose each other's updates of this count, which only moves a check.
        self._unchecked = _CHECK_INTERVAL

    def agrees_on(self, text: str) -> bool:
        """Whether both libraries give the same ids."""
        return bool(self._encode([text]).values.tolist() == self._reference_ids(text))

    def encode_batch(self, texts: Sequence[str]) -> Ragged:
        ids = self._encode(texts)
        self._unchecked += sum(map(len, texts))
        if self._unchecked >= _CHECK_INTERVAL and texts:
            self._unchecked = 0
            self._check(next((text for text in texts if not text.isascii()), texts[0]))
        return ids

    def _check(self, text: str) -> None:
        start = max(len(text) - _CHECK_CHARACTERS, 0) // 2
        excerpt = text[start : start + _CHECK_CHARACTERS]
        if not self.agrees_on(excerpt):
            raise OptionError(
                f"fastokens and tokenizers give different ids for the text {excerpt!r}, so "
                'earlier ids may be wrong too. Pass backend="tokenizers" to tokenize.'
            )

    def _reference_ids(self, text: str) -> list[int]:
        # Unlike `encode`, this releases the GIL.
        return self._reference.encode_batch_fast([text], add_special_tokens=False)[0].ids

    def _encode(self, texts: Sequence[str]) -> Ragged:
        try:
            values, offsets = self._fast.encode_batch_flat(list(texts), False, self._split_special)
        except BaseException as error:
            if not is_text_error(error):
                raise
        else:
            # The copy makes the array writable, as every other array of a batch is.
            return Ragged(np.frombuffer(values, "<i4").copy(), np.frombuffer(offsets, "<i8"))
        # For example, fastokens refuses a byte that has no token, which `tokenizers` leaves out.
        if len(texts) > 1:
            return concat([self._encode([text]) for text in texts])
        ids = np.array(self._reference_ids(texts[0]), np.int32)
        return Ragged(ids, np.array([0, len(ids)]))
