import pytest

import stoker

from jobs import run_job
from support import numbers

pytestmark = pytest.mark.peer

FIT = """
    import sys, torch, lightning, stoker
    from lightning.pytorch.callbacks import ModelCheckpoint
    from stoker.compat.lightning import LoaderCallback
    from support import numbers

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.ones(1))
        def note(self, kind, batch):
            assert batch["x"].tolist() == batch.ids.tolist()
            report([kind, self.current_epoch, batch.ids[batch.valid].tolist()])
        def training_step(self, batch):
            self.note("train", batch)
            return (self.weight * batch["y"]).sum()
        def validation_step(self, batch):
            if not self.trainer.sanity_checking:
                self.note("validate", batch)
        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.0)

    def fit(strategy, devices, steps=-1, resume=None, epochs=2):
        data = numbers(41).map(ones)
        loader = stoker.Loader(data.with_format("torch"), 2, shuffle=True)
        validation = stoker.Loader(numbers(15).with_format("torch"), 2)
        saver = ModelCheckpoint(".", "{step}", save_top_k=-1, every_n_train_steps=1,
                                auto_insert_metric_name=False, enable_version_counter=False)
        trainer = lightning.Trainer(
            accelerator="cpu", strategy=strategy, devices=devices, precision="64-true",
            max_epochs=epochs, max_steps=steps, logger=False, enable_progress_bar=False,
            callbacks=[LoaderCallback(), saver],
        )
        trainer.fit(Model(), loader, validation, ckpt_path=resume)
        trainer.save_checkpoint("end.ckpt")

    def ones(row):
        return {"y": 1.0}
"""


def fit(folder, *calls):
    main = "".join(f"        {call}\n" for call in calls)
    return run_job(folder, f'{FIT}\n    if __name__ == "__main__":\n{main}')


def rows(reports, kind, epoch):
    return [row for *place, rows in reports if place == [kind, epoch] for row in rows]


def test_resumes_on_more_ranks(tmp_path):
    first = fit(tmp_path, 'fit("ddp", 2, steps=5)')
    second = fit(tmp_path, 'fit("ddp_spawn", 3, resume="5.ckpt")')
    assert len(rows(first, "train", 0)) == 20
    for epoch in range(2):
        assert sorted(rows(first + second, "train", epoch)) == list(range(41))
        assert sorted(rows(second, "validate", epoch)) == list(range(15))


def test_resumes_inside_and_at_the_end_of_an_epoch(tmp_path):
    loader = stoker.Loader(numbers(41), 2, shuffle=True)
    expected = [["train", epoch, batch.ids.tolist()] for epoch in range(2) for batch in loader]
    steps = [1, 20, 21, 22]
    resumes = [f'fit("auto", 1, resume="{step}.ckpt")' for step in steps]
    extended = ['fit("auto", 1, epochs=1)', 'fit("auto", 1, resume="end.ckpt")']
    reports = fit(tmp_path, *extended, *resumes)
    trained = [report for report in reports if report[0] == "train"]
    assert trained == [report for step in [0, *steps] for report in expected[step:]]
