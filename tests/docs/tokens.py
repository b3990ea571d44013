"""Writes the Megatron pair and the Mosaic dataset that `docs/formats/tokens.md` opens."""

import numpy as np
from token_files import write_mds, write_megatron


def set_up(folder, monkeypatch):
    write_megatron(folder / "web_text_document", [[range(size)] for size in range(1, 60)])
    write_mds(folder / "c4" / "train", {"tokens": "bytes"}, [[np.arange(8).tobytes()]])
    yield
