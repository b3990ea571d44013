"""Pre-trains a tiny transformer on raw text, anneals it on the last source, and resumes exactly.

    python examples/train_language_model.py --checkpoint lm.pt
    python examples/train_language_model.py web.parquet math.jsonl --weights 3 1 --checkpoint lm.pt

Each source needs a field `text`. With none given, it learns counting and sums from generated lines.
Stop it at any time and run it again, also under torchrun: it resumes from the checkpoint. Until the
annealing has begun, you can also change the number of packs in either phase.
"""

import argparse
import os
from pathlib import Path

import torch
import torch.distributed as dist
from tokenizers import Tokenizer, models, pre_tokenizers
from torch import nn

import stoker

HEADS = 4


def byte_tokenizer():
    tokens = ["<|endoftext|>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokenizer = Tokenizer(models.BPE({token: n for n, token in enumerate(tokens)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    return tokenizer


def generated_sources():
    counts = [" ".join(map(str, range(n, n + 3 + n % 9))) for n in range(200)]
    sums = [f"{a} + {b} = {a + b}" for a in range(40) for b in range(40)]
    return {"counts": {"text": counts}, "sums": {"text": sums}}


class Model(nn.Module):
    def __init__(self, vocabulary_size, length, width=64):
        super().__init__()
        self.tokens = nn.Embedding(vocabulary_size, width)
        self.positions = nn.Embedding(length, width)
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(width, HEADS, 4 * width, 0.0, batch_first=True)
            for _ in range(2)
        )
        self.head = nn.Linear(width, vocabulary_size)

    def forward(self, tokens, positions, documents):
        # A token sees only earlier tokens of its own document.
        hidden = ~(documents[:, :, None] == documents[:, None, :]).tril()
        values = self.tokens(tokens) + self.positions(positions)
        for layer in self.layers:
            values = layer(values, hidden.repeat_interleave(HEADS, 0))
        return self.head(values)


parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("sources", nargs="*")
parser.add_argument("--weights", type=float, nargs="+", help="each source's share of the tokens")
parser.add_argument("--tokenizer", help="a tokenizer.json; by default each byte is a token")
parser.add_argument("--end-token", default="<|endoftext|>", help="the token after each document")
parser.add_argument("--checkpoint", type=Path, required=True)
parser.add_argument("--length", type=int, default=64, help="tokens in a pack")
parser.add_argument("--packs", type=int, default=4000, help="the length of the main phase")
parser.add_argument("--anneal-packs", type=int, default=800, help="the length of the annealing")
parser.add_argument("--batch-size", type=int, default=16)
parser.add_argument("--save-every", type=int, default=50, help="steps between checkpoints")
parser.add_argument("--stop-at", type=int, help="save and stop after this step")
options = parser.parse_args()

if distributed := "RANK" in os.environ:
    dist.init_process_group("gloo")

tokenizer = Tokenizer.from_file(options.tokenizer) if options.tokenizer else byte_tokenizer()
if (end := tokenizer.token_to_id(options.end_token)) is None:
    parser.error(f"The tokenizer has no token {options.end_token}. Pass --end-token.")
sources = {path: path for path in options.sources} or generated_sources()
packs = {
    name: stoker.open(source)
    .tokenize(tokenizer)
    .pack("input_ids", options.length + 1, separator=end, overlap=1)
    for name, source in sources.items()
}
weights = dict(zip(packs, options.weights or [1] * len(packs), strict=True))
last = list(packs)[-1]
run = stoker.phases(
    [
        stoker.blend(packs, weights, length=options.packs),
        stoker.blend({last: packs[last]}, {last: 1}, length=options.anneal_packs),
    ]
)
loader = stoker.Loader(run.with_format("transformers"), options.batch_size, shuffle=True)

torch.manual_seed(0)
model = Model(tokenizer.get_vocab_size(), options.length)
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
stateful, step = {"model": model, "optimizer": optimizer, "loader": loader}, 0
if options.checkpoint.exists():
    saved = torch.load(options.checkpoint)
    step = saved["step"]
    for name, component in stateful.items():
        component.load_state_dict(saved[name])
network = nn.parallel.DistributedDataParallel(model) if distributed else model

for batch in loader if loader.epoch == 0 else ():  # The whole run is one epoch.
    scores = network(batch["input_ids"], batch["position_ids"], batch["seq_idx"])
    targets = batch["shift_labels"]  # These are -100 in fillers, and at the ends of documents.
    total = nn.functional.cross_entropy(scores.transpose(1, 2), targets, reduction="sum")
    loss = total / (targets != -100).sum().clamp(min=1)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    step += 1
    should_stop = step == options.stop_at or loader.epoch > 0
    should_save = should_stop or step % options.save_every == 0
    if should_save and not (distributed and dist.get_rank()):  # All ranks have this state.
        partial = options.checkpoint.with_suffix(".partial")
        states = {name: component.state_dict() for name, component in stateful.items()}
        torch.save(states | {"step": step}, partial)
        partial.replace(options.checkpoint)
        print(f"step {step}: loss {loss.item():.3f}", flush=True)
    if should_stop:
        break
print(loader.stats())
if distributed:
    dist.destroy_process_group()
