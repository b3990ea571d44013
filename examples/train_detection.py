"""Trains an FCOS detector with large-scale jitter on COCO, YOLO or a table, with exact resume.

    python examples/train_detection.py coco --split train2017 --checkpoint fcos.pt
    python examples/train_detection.py data.yaml --split train --checkpoint fcos.pt
    torchrun --nproc-per-node 8 examples/train_detection.py 'train-*.parquet' --checkpoint fcos.pt

A table's row has an `image`, and `objects` with the lists `bbox` and `category`. Stop the script at
any time and run it again, on any number of GPUs: it resumes from the checkpoint.
"""

import argparse
import os
from pathlib import Path

import torch
import torch.distributed as dist
from torchvision.models.detection import FCOS
from torchvision.models.detection.backbone_utils import resnet_fpn_backbone
from torchvision.ops.feature_pyramid_network import LastLevelP6P7

import stoker
from stoker import augment

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("source")
parser.add_argument("--split", help="such as train, if the source holds several")
parser.add_argument("--checkpoint", type=Path, required=True)
parser.add_argument("--box-format", default="xywh", help="how a table stores its boxes")
parser.add_argument("--classes", type=int, help="the number of classes, if they have no names")
parser.add_argument("--size", type=int, default=640)
parser.add_argument("--batch-size", type=int, default=16)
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

# torchvision's detectors normalise their input, and take boxes as corners in pixels.
image = stoker.Image(
    size=options.size,
    crop=stoker.ScaleJitter((0.1, 2)),
    flip=0.5,
    fill=114,
    augment=[augment.ColorJitter(0.3, 0.3, 0.3, p=0.5)],
    dtype="float32",
)
boxes = stoker.Boxes("image", options.box_format, labels="category", output_format="xyxy")
data = stoker.open(options.source, split=options.split)
if data.config()["source"]["format"] in ("coco", "yolo"):
    data = stoker.open(options.source, split=options.split, masks=False)
category = data.features["objects"].child("category").feature
classes = options.classes or getattr(category, "num_classes", 0) or parser.error("pass --classes")
data = data.select_columns(["image", "objects"])
data = data.decode(image=image, objects={"bbox": boxes}).with_format("torch")
loader = stoker.Loader(
    data, options.batch_size, shuffle=True, last="drop", on_error="replace", device=device
)

torch.manual_seed(0)
backbone = resnet_fpn_backbone(
    backbone_name="resnet18",
    weights=None,
    norm_layer=torch.nn.BatchNorm2d,
    trainable_layers=5,
    returned_layers=[2, 3, 4],
    extra_blocks=LastLevelP6P7(256, 256),
)
model = FCOS(backbone, classes, min_size=options.size, max_size=options.size).to(device)
optimizer = torch.optim.AdamW(model.parameters(), lr=2e-4, weight_decay=0.05)
stateful, step = {"model": model, "optimizer": optimizer, "loader": loader}, 0
if options.checkpoint.exists():
    saved = torch.load(options.checkpoint, map_location=device)
    step = saved["step"]
    for name, component in stateful.items():
        component.load_state_dict(saved[name])
network = torch.nn.parallel.DistributedDataParallel(model) if distributed else model


def target(objects):
    """Returns the boxes and labels of one picture, without COCO's crowds."""
    keep = objects["iscrowd"] == 0 if "iscrowd" in objects else slice(None)
    return {"boxes": objects["bbox"][keep], "labels": objects["category"][keep]}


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
    for batch in loader:
        targets = [target(objects) for objects in batch["objects"]]
        loss = sum(network(list(batch["image"]), targets).values())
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
