"""Trains a small classifier with Ray Train on WebDataset shards of `jpg` and `cls`.

    python examples/ray_train.py "imagenet/train-*.tar" /shared/runs --workers 8 --gpu

Run it again, with any number of workers, and it resumes from the last checkpoint. Every node must
be able to read the shards and write the runs folder.
"""

import argparse
import tempfile
from pathlib import Path

import ray.train
import ray.train.torch
import torch
from torch import nn

import stoker


def train(config):
    device = ray.train.torch.get_device()
    loader = stoker.Loader(
        config["data"],
        config["batch_size"],
        shuffle=True,
        device=device,
        executor=config["executor"],
    )
    model = nn.Sequential(
        nn.Conv2d(3, 32, 5, 4),
        nn.ReLU(),
        nn.AdaptiveAvgPool2d(4),
        nn.Flatten(),
        nn.Linear(512, 1000),
    ).to(device)
    optimizer = torch.optim.AdamW(model.parameters())
    stateful, samples = {"model": model, "optimizer": optimizer, "loader": loader}, 0
    if checkpoint := ray.train.get_checkpoint():
        with checkpoint.as_directory() as folder:
            saved = torch.load(Path(folder, "state.pt"), map_location=device)
        samples = saved["samples"]
        for name, component in stateful.items():
            component.load_state_dict(saved[name])
    parallel = ray.train.torch.prepare_model(model)

    for epoch in range(loader.epoch, config["epochs"]):
        for step, batch in enumerate(loader, 1):
            valid = torch.from_numpy(batch.valid).to(device)
            scores = parallel(batch["jpg"] / 255)
            loss = (
                nn.functional.cross_entropy(scores, batch["cls"], reduction="none") * valid
            ).mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            count = valid.sum()
            torch.distributed.all_reduce(count)
            samples += count
            if step % config["save_every"] == 0 or loader.epoch != epoch:
                save(stateful, {"loss": loss.item(), "samples": int(samples)})


def save(stateful, metrics):
    """The loader's state is the same on every rank, so one rank writes it."""
    with tempfile.TemporaryDirectory() as folder:
        checkpoint = None
        if ray.train.get_context().get_world_rank() == 0:
            state = {name: component.state_dict() for name, component in stateful.items()}
            torch.save({**state, **metrics}, Path(folder, "state.pt"))
            checkpoint = ray.train.Checkpoint.from_directory(folder)
        ray.train.report(metrics, checkpoint)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shards")
    parser.add_argument("runs", help="an absolute path or a URL for the checkpoints")
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--gpu", action="store_true")
    parser.add_argument("--epochs", type=int, default=1)
    parser.add_argument("--batch-size", type=int, default=64)
    parser.add_argument("--save-every", type=int, default=500, help="steps")
    parser.add_argument("--executor", default="threads")
    options = parser.parse_args(arguments)

    data = stoker.open(options.shards).select_columns(["jpg", "cls"])
    data = data.decode(jpg=stoker.Image(size=64, crop="random", flip=0.5)).with_format("torch")
    return ray.train.torch.TorchTrainer(
        train,
        train_loop_config={**vars(options), "data": data},
        scaling_config=ray.train.ScalingConfig(num_workers=options.workers, use_gpu=options.gpu),
        run_config=ray.train.RunConfig(
            name="stoker-example",
            storage_path=options.runs,
            checkpoint_config=ray.train.CheckpointConfig(num_to_keep=2),
            failure_config=ray.train.FailureConfig(max_failures=3),
        ),
    ).fit()


if __name__ == "__main__":
    print(main().metrics)
