"""Trains a tiny byte-level transformer on a packed blend of text sources, with exact resume.

    python examples/train_language_model.py --checkpoint lm.pt
    python examples/train_language_model.py a.parquet b.jsonl --weights 3 1 --checkpoint lm.pt

Each source needs a field `text`. With none given, it learns sums and counting from generated lines.
Stop it at any time and run it again, also under torchrun: it resumes from the checkpoint.
"""

import argparse
import os
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from torch import nn

import stoker

END = 256  # The token after each document; the others are bytes.
HEADS = 4


def tokenize(sample):
    return {"tokens": np.frombuffer(sample["text"].encode(), np.uint8)}


def generated_sources():
    sums = [f"{a} + {b} = {a + b}" for a in range(40) for b in range(40)]
    counts = [" ".join(map(str, range(n, n + 3 + n % 9))) for n in range(200)]
    return [{"text": sums}, {"text": counts}]


class Model(nn.Module):
    def __init__(self, length, width=64):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(END + 1, width), nn.Embedding(length, width)
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(width, HEADS, 4 * width, 0.0, batch_first=True)
            for _ in range(2)
        )
        self.head = nn.Linear(width, END + 1)

    def forward(self, tokens, position_ids, segment_ids, mask):
        """Returns the loss of each next-token prediction, and a mask of those that count."""
        # A token sees only earlier tokens of its own document.
        attention_mask = ~(segment_ids[:, :, None] == segment_ids[:, None, :]).tril()
        values = self.tokens(tokens) + self.positions(position_ids)
        for layer in self.layers:
            values = layer(values, attention_mask.repeat_interleave(HEADS, 0))
        scores = self.head(values[:, :-1]).transpose(1, 2)
        losses = nn.functional.cross_entropy(scores, tokens[:, 1:], reduction="none")
        return losses, mask[:, 1:] & (segment_ids[:, 1:] == segment_ids[:, :-1])


parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("sources", nargs="*")
parser.add_argument("--weights", type=float, nargs="+", help="each source's share of the tokens")
parser.add_argument("--checkpoint", type=Path, required=True)
parser.add_argument("--length", type=int, default=64)
parser.add_argument("--batch-size", type=int, default=16)
parser.add_argument("--steps", type=int, default=300)
parser.add_argument("--save-every", type=int, default=50, help="steps between checkpoints")
options = parser.parse_args()

if distributed := "RANK" in os.environ:
    dist.init_process_group("gloo")

packed = [
    stoker.open(source)
    .select_columns("text")
    .map(tokenize)
    .pack("tokens", options.length, separator=END, key="utf-8 bytes")
    for source in options.sources or generated_sources()
]
data = stoker.blend(packed, options.weights).with_format("torch")
loader = stoker.Loader(data, options.batch_size, shuffle=True, last="pad")

torch.manual_seed(0)
model = Model(options.length)
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
stateful, step = {"model": model, "optimizer": optimizer, "loader": loader}, 0
if options.checkpoint.exists():
    saved = torch.load(options.checkpoint)
    step = saved["step"]
    for name, component in stateful.items():
        component.load_state_dict(saved[name])
network = nn.parallel.DistributedDataParallel(model) if distributed else model

while step < options.steps:
    for batch in loader:
        losses, counted = network(**batch)
        counted = counted & torch.from_numpy(batch.valid)[:, None]  # Ignore the padding rows.
        loss = (losses * counted).sum() / counted.sum().clamp(min=1)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        step += 1
        should_save = step % options.save_every == 0 or step == options.steps
        if should_save and not (distributed and dist.get_rank()):  # All ranks have this state.
            partial = options.checkpoint.with_suffix(".partial")
            states = {name: component.state_dict() for name, component in stateful.items()}
            torch.save(states | {"step": step}, partial)
            partial.replace(options.checkpoint)
            mixture = np.bincount(batch.sources, minlength=len(packed)).tolist()
            print(f"step {step}: loss {loss.item():.3f}, packs by source {mixture}", flush=True)
        if step == options.steps:
            break
if distributed:
    dist.destroy_process_group()
