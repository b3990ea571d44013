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
