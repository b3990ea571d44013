"""Loaders under Accelerate, in real jobs on the CPU."""

import pytest

from jobs import run_job

pytestmark = pytest.mark.peer

TRAIN = """
    import os, torch, stoker
    from accelerate import Accelerator
    from accelerate.utils import send_to_device
    from stoker.compat.accelerate import prepare
    from support import numbers

    data = numbers(29).with_format("torch")
    loader = stoker.Loader(data, 2, shuffle=True, last="pad")
    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=4)
    model = torch.nn.Linear(1, 1)
    model, loader = accelerator.prepare(model, prepare(accelerator, loader))
    if resumed := os.path.exists("state"):
        accelerator.load_state("state")
    for step, batch in enumerate(loader):
        batch = send_to_device(batch, "cpu")
        with accelerator.accumulate(model):
            accelerator.backward(model(batch["x"].float()[:, None]).sum())
        rows, valid = accelerator.gather_for_metrics((batch["x"], torch.from_numpy(batch.valid)))
        if accelerator.is_main_process:
            report([rows[valid].tolist(), accelerator.sync_gradients])
        if step == 3 and not resumed:
            accelerator.save_state("state")
            break
    accelerator.wait_for_everyone()
    accelerator.end_training()
"""


def test_saved_on_two_ranks_and_resumed_on_one(tmp_path):
    reports = run_job(tmp_path, TRAIN, ranks=2) + run_job(tmp_path, TRAIN)
    assert sorted(row for rows, _ in reports for row in rows) == list(range(29))
    assert [step for step, (_, stepped) in enumerate(reports) if stepped] == [3, 7, 10]


def test_schedules_and_metrics_on_two_ranks(tmp_path):
    code = """
        import torch
        from accelerate import Accelerator
        import stoker
        from stoker.compat.accelerate import prepare
        from support import numbers

        accelerator = Accelerator(cpu=True)

        def last_rates(loader, wrap):
            optimizer = torch.optim.SGD([torch.nn.Parameter(torch.ones(1))], 1.0)
            schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, 2 * len(loader))
            optimizer, schedule, loader = accelerator.prepare(optimizer, schedule, wrap(loader))
            rates = []
            for epoch in range(2):
                for batch in loader:
                    optimizer.step()
                    schedule.step()
                    rates.append(round(schedule.get_last_lr()[0], 6))
            return rates

        def loader(count, **options):
            return stoker.Loader(numbers(count).with_format("torch"), 2, **options)

        def gathered(count, **options):
            tensors, objects, losses = [], [], []
            for batch in prepare(accelerator, loader(count, **options)):
                found = accelerator.gather_for_metrics({"x": batch["x"], "loss": torch.tensor(1)})
                tensors += found["x"].tolist()
                losses += found["loss"].tolist()
                objects += accelerator.gather_for_metrics(batch.ids.tolist())
            return sorted(tensors), sorted(objects), len(losses)

        report([
            last_rates(loader(8), lambda one: prepare(accelerator, one)),
            last_rates(loader(8), lambda one: one),
            last_rates(torch.utils.data.DataLoader(range(8), 2), lambda one: one),
            gathered(5), gathered(7), gathered(5, last="pad"),
        ])
        accelerator.end_training()
    """
    rates = [0.75, 0.5, 0.25, 0.0]
    metrics = [[[*range(count)], [*range(count)], 4] for count in (5, 7, 5)]
    assert run_job(tmp_path, code, ranks=2) == [[rates, rates, rates, *metrics]] * 2


def test_only_the_training_data_decides_how_a_scheduler_steps(tmp_path):
    code = """
        import torch, stoker
        from accelerate import Accelerator
        from stoker.compat.accelerate import prepare
        from support import numbers

        accelerator = Accelerator(cpu=True)
        sources = {
            "stoker": lambda: stoker.Loader(numbers(6), 1),
            "prepared stoker": lambda: prepare(accelerator, stoker.Loader(numbers(6), 1)),
            "prepared torch": lambda: accelerator.prepare(torch.utils.data.DataLoader(range(6))),
            "list": lambda: [0, 1, 2],
        }

        def scheduler_steps(training, validation, validate_first=False):
            optimizer = torch.optim.SGD([torch.nn.Parameter(torch.ones(1))], 1.0)
            schedule = torch.optim.lr_scheduler.StepLR(optimizer, 1)
            optimizer, scheduler = accelerator.prepare(optimizer, schedule)
            held_open = iter(sources[validation]())
            if validate_first:
                next(held_open)
            for step, batch in enumerate(sources[training]()):
                optimizer.step()
                scheduler.step()
                if step == 0:
                    next(held_open)
            list(held_open)
            return schedule.last_epoch

        report([
            scheduler_steps("prepared torch", "stoker"),
            scheduler_steps("prepared torch", "stoker", validate_first=True),
            scheduler_steps("prepared torch", "prepared stoker"),
            scheduler_steps("list", "stoker"),
            scheduler_steps("stoker", "prepared torch"),
            scheduler_steps("prepared stoker", "prepared torch", validate_first=True),
        ])
        accelerator.end_training()
    """
    # There are three optimizer steps. Accelerate's own rule multiplies them by the two ranks.
    assert run_job(tmp_path, code, ranks=2) == [[6, 6, 6, 6, 3, 3]] * 2


def test_tensor_parallel_ranks_get_what_a_prepared_dataloader_gives(tmp_path):
    code = """
        import torch, stoker
        from accelerate import Accelerator, ParallelismConfig
        from support import numbers

        loader = stoker.Loader(numbers(4), 2)
        # Accelerate wants GPUs for this, though its mesh and its sharding work on CPUs.
        ParallelismConfig._validate_accelerator = lambda *arguments: None
        accelerator = Accelerator(cpu=True, parallelism_config=ParallelismConfig(tp_size=2))
        theirs = accelerator.prepare_data_loader(torch.utils.data.DataLoader(range(4), 2))
        report([[b.ids.tolist() for b in loader], [b.tolist() for b in theirs]])
        accelerator.end_training()
    """
    assert run_job(tmp_path, code, ranks=2) == [[[[0, 1], [2, 3]]] * 2] * 2
