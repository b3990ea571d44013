"""Trains a vision transformer with DeiT's augmentation and mixup, with exact resume.

    python examples/train_deit.py 'train-*.tar' --checkpoint deit.pt
    torchrun --nproc-per-node 8 examples/train_deit.py 'train-*.tar' --checkpoint deit.pt

The source is tar shards (`jpg`, `cls`) or an image folder. The model comes from timm. Stop the
script at any time and run it again: it resumes from the checkpoint.
"""

import argparse
import math
import os
from pathlib import Path

import timm
import torch
import torch.distributed as dist

import stoker
from stoker import augment

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("source")
parser.add_argument("--split", help="such as train, if the source holds several")
parser.add_argument("--checkpoint", type=Path, required=True)
parser.add_argument("--model", default="deit_small_patch16_224")
parser.add_argument("--classes", type=int, default=1000)
parser.add_argument("--size", type=int, default=224)
parser.add_argument("--batch-size", type=int, default=128, help="for each GPU")
parser.add_argument("--epochs", type=int, default=300)
parser.add_argument("--save-every", type=int, default=500, help="steps between checkpoints")
parser.add_argument("--stop-at", type=int, help="stop at this step, as a pre-empted job would")
options = parser.parse_args()

device = torch.device("cpu")
if torch.cuda.is_available():
    device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
    torch.cuda.set_device(device)
if distributed := "RANK" in os.environ:
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
is_rank_zero = not distributed or dist.get_rank() == 0

ranks = dist.get_world_size() if distributed else 1

data = stoker.open(options.source, split=options.split)
if "jpg" in data.features:
    data = data.rename_columns({"jpg": "image", "cls": "label"})
image = stoker.Image(
    size=options.size,
    crop="random",
    flip=0.5,
    interpolation="bicubic",
    mean=(0.485, 0.456, 0.406),
    std=(0.229, 0.224, 0.225),
    augment=[augment.RandAugment(count=2, magnitude=9, std=0.5), augment.Erase(p=0.25)],
)
data = data.select_columns(["image", "label"]).decode(image=image).with_format("torch")
data = data.mixup(
    "image", "label", alpha=0.8, cutmix=1.0, smoothing=0.1, num_classes=options.classes
)
loader = stoker.Loader(
    data, options.batch_size, shuffle=True, last="pad", on_error="replace", device=device
)

torch.manual_seed(0)
model = timm.create_model(
    options.model, num_classes=options.classes, img_size=options.size, drop_path_rate=0.1
).to(device)
optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0.05)
stateful, step = {"model": model, "optimizer": optimizer, "loader": loader}, 0
if options.checkpoint.exists():
    saved = torch.load(options.checkpoint, map_location=device)
    step = saved["step"]
    for name, component in stateful.items():
        component.load_state_dict(saved[name])
network = torch.nn.parallel.DistributedDataParallel(model) if distributed else model


def save() -> None:
    if is_rank_zero:  # The loader's state is the same on every rank.
        partial = options.checkpoint.with_suffix(".partial")
        torch.save(
            {name: component.state_dict() for name, component in stateful.items()} | {"step": step},
            partial,
        )
        partial.replace(options.checkpoint)


while loader.epoch < options.epochs and step != options.stop_at:
    epoch = loader.epoch
    # The rate warms up for five epochs, and falls along a cosine.
    schedule = min((epoch + 1) / 5, (1 + math.cos(math.pi * epoch / options.epochs)) / 2)
    optimizer.param_groups[0]["lr"] = 5e-4 * options.batch_size * ranks / 512 * schedule
    for batch in loader:
        torch.manual_seed(step * ranks + int(os.environ.get("RANK", 0)))  # For stochastic depth.
        # After mixup, each label is a row of class probabilities.
        losses = torch.nn.functional.cross_entropy(
            network(batch["image"]), batch["label"], reduction="none"
        )
        # Ignore the rows that only pad the last batch.
        loss = (losses * torch.as_tensor(batch.valid, device=device)).mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        step += 1
        if step == options.stop_at:
            break
        if step % options.save_every == 0:
            save()
    save()
    if is_rank_zero:
        print(f"epoch {epoch}, step {step}: loss {loss.item():.4f}", flush=True)
if distributed:
    dist.destroy_process_group()
