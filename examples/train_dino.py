"""Trains a vision transformer without labels, on DINO's ten views, with exact resume.

    python examples/train_dino.py 'train-*.tar' --checkpoint dino.pt
    torchrun --nproc-per-node 8 examples/train_dino.py 'train-*.tar' --checkpoint dino.pt

The source is tar shards (`jpg`, `cls`) or an image folder. The model comes from timm. Stop the
script at any time and run it again: it resumes from the checkpoint.
"""

import argparse
import copy
import math
import os
from pathlib import Path

import timm
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.functional import linear, normalize

import stoker
from stoker import augment

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("source")
parser.add_argument("--split", help="such as train, if the source holds several")
parser.add_argument("--checkpoint", type=Path, required=True)
parser.add_argument("--model", default="vit_small_patch16_224")
parser.add_argument("--prototypes", type=int, default=65536, help="the size of the head's output")
parser.add_argument("--size", type=int, default=224, help="of the two large views")
parser.add_argument("--small-size", type=int, default=96, help="of the eight small views")
parser.add_argument("--batch-size", type=int, default=64, help="for each GPU")
parser.add_argument("--epochs", type=int, default=100)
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


def view(size: int, area: tuple[float, float], blur: float, solarize: float = 0) -> stoker.Image:
    return stoker.Image(
        size=size,
        crop=stoker.RandomCrop(area=area),
        flip=0.5,
        interpolation="bicubic",
        mean=(0.485, 0.456, 0.406),
        std=(0.229, 0.224, 0.225),
        augment=[
            augment.ColorJitter(0.4, 0.4, 0.2, 0.1, p=0.8),
            augment.Grayscale(p=0.2),
            augment.GaussianBlur(sigma=(0.1, 2), p=blur),
            augment.Solarize(p=solarize),
        ],
    )


large = [view(options.size, (0.4, 1), blur=1), view(options.size, (0.4, 1), blur=0.1, solarize=0.2)]
small = [view(options.small_size, (0.05, 0.4), blur=0.5)] * 8
data = stoker.open(options.source, split=options.split)
if "jpg" in data.features:
    data = data.rename_columns({"jpg": "image"})
data = data.select_columns(["image"]).decode(image=stoker.Views(large + small)).with_format("torch")
loader = stoker.Loader(
    data, options.batch_size, shuffle=True, last="drop", on_error="replace", device=device
)


class Network(nn.Module):
    """A backbone with a head that compares each image with a set of learned prototypes."""

    def __init__(self) -> None:
        super().__init__()
        self.backbone = timm.create_model(
            options.model, num_classes=0, img_size=options.size, dynamic_img_size=True
        )
        layers = [nn.Linear(self.backbone.num_features, 2048), nn.GELU()]
        self.head = nn.Sequential(*layers, nn.Linear(2048, 2048), nn.GELU(), nn.Linear(2048, 256))
        self.prototypes = nn.Parameter(torch.randn(options.prototypes, 256) / 16)
        self.register_buffer("centre", torch.zeros(options.prototypes))  # The teacher's mean score.

    def forward(self, views: list[torch.Tensor]) -> torch.Tensor:
        """Returns scores of shape (views, images, prototypes)."""
        groups = [torch.cat(group) for group in (views[:2], views[2:]) if group]
        features = self.head(torch.cat([self.backbone(group) for group in groups]))
        return linear(normalize(features), normalize(self.prototypes)).unflatten(
            0, (len(views), -1)
        )


torch.manual_seed(0)
student = Network().to(device)
teacher = copy.deepcopy(student).requires_grad_(False)
optimizer = torch.optim.AdamW(student.parameters(), weight_decay=0.04)
stateful = {"student": student, "teacher": teacher, "optimizer": optimizer, "loader": loader}
step = 0
if options.checkpoint.exists():
    saved = torch.load(options.checkpoint, map_location=device)
    step = saved["step"]
    for name, component in stateful.items():
        component.load_state_dict(saved[name])
network = nn.parallel.DistributedDataParallel(student) if distributed else student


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
    cosine = (1 + math.cos(math.pi * epoch / options.epochs)) / 2
    schedule = min((epoch + 1) / 10, cosine)
    optimizer.param_groups[0]["lr"] = 5e-4 * options.batch_size * ranks / 256 * schedule
    for batch in loader:
        views = batch["image"]  # A list of ten batches of images.
        scores = teacher(views[:2])
        targets = ((scores - teacher.centre) / 0.04).softmax(-1)
        predictions = (network(views) / 0.1).log_softmax(-1)
        # Each view is trained to match the teacher's output for the large views other than itself.
        losses = -torch.einsum("tik,sik->ts", targets, predictions) / options.batch_size
        loss = (losses.sum() - losses.trace()) / (losses.numel() - 2)
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(student.parameters(), 3)
        optimizer.step()
        with torch.no_grad():
            for average, weight in zip(teacher.parameters(), student.parameters(), strict=True):
                average.lerp_(weight, 0.004 * cosine)
            mean_score = scores.mean((0, 1)) / ranks
            if distributed:
                dist.all_reduce(mean_score)
            teacher.centre.lerp_(mean_score, 0.1)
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
