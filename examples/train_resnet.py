"""Trains a ResNet-18 on tar shards (`jpg`, `cls`) or an image folder, with exact resume.

    python examples/train_resnet.py 'train-*.tar' --checkpoint resnet.pt
    torchrun --nproc-per-node 8 examples/train_resnet.py 'train-*.tar' --checkpoint resnet.pt

Stop it at any time and run it again, on any number of GPUs: it resumes from the checkpoint.
"""

import argparse
import os
from pathlib import Path

import torch
import torch.distributed as dist
import torchvision

import stoker

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("source")
parser.add_argument("--split", help="such as train, if the source holds several")
parser.add_argument("--checkpoint", type=Path, required=True)
parser.add_argument("--classes", type=int, default=1000)
parser.add_argument("--size", type=int, default=224)
parser.add_argument("--batch-size", type=int, default=256)
parser.add_argument("--epochs", type=int, default=90)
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

data = stoker.open(options.source, split=options.split)
if "jpg" in data.features:
    data = data.rename_columns({"jpg": "image", "cls": "label"})
normalization = {"dtype": "float32", "mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}
image = stoker.Image(size=options.size, crop="random", flip=0.5, **normalization)
data = data.select_columns(["image", "label"]).decode(image=image).with_format("torch")
loader = stoker.Loader(
    data, options.batch_size, shuffle=True, last="pad", on_error="replace", device=device
)

torch.manual_seed(0)
model = torchvision.models.resnet18(num_classes=options.classes).to(device)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9, weight_decay=1e-4)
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
    optimizer.param_groups[0]["lr"] = 0.1 * 0.1 ** (epoch // 30)
    for batch in loader:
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
