"""Token ids in Parquet, and raw text and tokenized chats in JSON Lines."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq


def set_up(folder, monkeypatch):
    rng = np.random.default_rng(0)

    def documents(count, longest):
        return [rng.integers(50256, size=n).tolist() for n in rng.integers(5, longest, count)]

    (folder / "web").mkdir()
    pq.write_table(pa.table({"input_ids": documents(100, 900)}), folder / "web" / "0.parquet")
    rows = {
        "books": [{"text": "Once upon a time. " * count} for count in range(1, 40)],
        "chats": [{"input_ids": ids, "labels": ids} for ids in documents(64, 200)],
    }
    for name, values in rows.items():
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in values))
    yield
