"""Loaders under real Lightning trainers: resuming, limited epochs and several ranks."""

import importlib

import pytest
import torch

import stoker

from jobs import run_job
from support import numbers

pytestmark = pytest.mark.peer

FIT = """
    import sys, torch, lightning, stoker
    from lightning.pytorch.callbacks import ModelCheckpoint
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
            callbacks=[saver],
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


class FitRunner:
    """Fits in this process, and records the rows of each step and the epochs that validated."""

    def __init__(self, package, folder):
        self.package, self.folder = importlib.import_module(package), folder

    def __call__(self, loaders, resume=None, callbacks=(), without_callback=False, **options):
        steps, self.validated = [], []
        run = self

        class Model(self.package.LightningModule):
            def __init__(self):
                super().__init__()
                self.weight = torch.nn.Parameter(torch.ones(1))

            def train_dataloader(self):
                return loaders(self.current_epoch) if callable(loaders) else loaders

            def training_step(self, batch):
                parts = batch if isinstance(batch, list) else [batch]
                steps.append((self.current_epoch, *(part.ids.tolist() for part in parts)))
                return self.weight.sum()

            def val_dataloader(self):
                return stoker.Loader(numbers(1), 1)

            def validation_step(self, batch):
                run.validated.append(self.current_epoch)

            def configure_optimizers(self):
                return torch.optim.SGD(self.parameters(), 0.0)

        saver = self.package.callbacks.ModelCheckpoint(
            self.folder,
            "{step}",
            save_top_k=-1,
            every_n_train_steps=1,
            auto_insert_metric_name=False,
        )
        self.trainer = trainer = self.package.Trainer(
            accelerator="cpu",
            logger=False,
            enable_progress_bar=False,
            enable_model_summary=False,
            num_sanity_val_steps=0,
            callbacks=[*callbacks, saver],
            **options,
        )
        if without_callback:
            trainer.callbacks = [saver]
        trainer.fit(Model(), ckpt_path=resume and self.folder / f"{resume}.ckpt")
        return steps


@pytest.fixture
def run(tmp_path):
    return FitRunner("lightning.pytorch", tmp_path)


def shuffled(count=10, batch_size=2):
    return stoker.Loader(numbers(count), batch_size, shuffle=True)


def steps_of(epochs, limit=None, count=10):
    loader = shuffled(count)
    return [
        (epoch, loader.rebuild(step, epoch=epoch).ids.tolist())
        for epoch in epochs
        for step in range(limit or len(loader))
    ]


@pytest.mark.parametrize("package", ["lightning.pytorch", "pytorch_lightning"])
@pytest.mark.parametrize("saved_without_callback", [False, True])
def test_both_packages_resume_between_epochs(tmp_path, package, saved_without_callback):
    run = FitRunner(package, tmp_path)
    run(shuffled(), max_epochs=2, without_callback=saved_without_callback)
    run.trainer.save_checkpoint(tmp_path / "end.ckpt")
    assert run(shuffled(), "end", max_epochs=3) == steps_of([2])


def test_epochs_of_different_lengths_are_all_trained_and_validated(run):
    def loader():
        short, long = stoker.open({"size": [1, 1]}), stoker.open({"size": [1, 4, 4, 4, 1]})
        data = stoker.blend([short, long], length=4)
        return stoker.Loader(data, stoker.Budget("size", 4), shuffle=True)

    own = loader()
    expected = [(epoch, batch.ids.tolist()) for epoch in range(8) for batch in own]
    epochs = [epoch for epoch, _ in expected]
    lengths = [*map(epochs.count, range(8))]
    assert min(lengths) < lengths[0] < max(lengths)
    assert run(loader(), max_epochs=8) == expected
    assert run.validated == list(range(8))
    for epoch in (lengths.index(min(lengths)), lengths.index(max(lengths))):
        for step in (epochs.index(epoch), epochs.index(epoch) + lengths[epoch] - 1):
            assert run(loader(), step, max_epochs=8) == expected[step:]
            assert run.validated[epoch - 8 :] == list(range(epoch, 8))


def test_a_callback_that_the_user_passes_is_the_only_one(run):
    from stoker.compat.lightning import LoaderCallback

    user_callback = LoaderCallback()
    assert run(shuffled(), max_epochs=2, callbacks=[user_callback]) == steps_of([0, 1])
    assert [item for item in run.trainer.callbacks if isinstance(item, LoaderCallback)] == [
        user_callback
    ]


@pytest.mark.parametrize("reload", [0, 1])
def test_limited_epochs_start_over_and_resume(run, reload):
    options = {
        "max_epochs": 4,
        "limit_train_batches": 2,
        "reload_dataloaders_every_n_epochs": reload,
    }
    expected = steps_of(range(4), 2)
    assert run(lambda epoch: shuffled(), **options) == expected
    assert run.validated == [0, 1, 2, 3]
    for step in (1, 2, 3, 4):
        assert run(lambda epoch: shuffled(), step, **options) == expected[step:]


def test_overfitting_repeats_the_same_batches(run):
    first = [ids for _, ids in steps_of([0], 2)]
    expected = [(epoch, ids) for epoch in range(3) for ids in first]
    assert run(shuffled(), max_epochs=3, overfit_batches=2) == expected
    for step in (2, 3):
        assert run(shuffled(), step, max_epochs=3, overfit_batches=2) == expected[step:]


@pytest.mark.parametrize("taken", [1, 4])
def test_a_loader_that_starts_inside_an_epoch_finishes_it_and_is_validated(run, taken):
    loader = shuffled()
    loader.load_state_dict(loader.state_dict() | {"position": 2 * taken})
    assert run(loader, max_epochs=2) == steps_of([0, 1])[taken:]
    assert run.validated == [0, 1]


@pytest.mark.parametrize("batch_size", [1, 4])
@pytest.mark.parametrize("step", [2, 5])
def test_epochs_stay_complete_when_the_batch_size_changes(run, batch_size, step):
    first = run(shuffled(), max_epochs=1)[:step]
    second = run(shuffled(10, batch_size), step, max_epochs=2)
    for epoch in range(2):
        assert sorted(r for e, ids in first + second if e == epoch for r in ids) == [*range(10)]
    assert run.validated[-1] == 1


def test_loaders_of_different_lengths_resume(run):
    uninterrupted = run([shuffled(4), shuffled()], max_epochs=3)
    assert [(epoch, ids) for epoch, _, ids in uninterrupted] == steps_of(range(3))
    for step in (3, 5, 7):
        assert run([shuffled(4), shuffled()], step, max_epochs=3) == uninterrupted[step:]


def test_reloaded_loaders_may_hold_other_data_in_each_epoch(run):
    def growing(epoch):
        return shuffled(4 + 2 * epoch)

    options = {"max_epochs": 3, "reload_dataloaders_every_n_epochs": 1}
    uninterrupted = run(growing, **options)
    assert uninterrupted == [step for e in range(3) for step in steps_of([e], count=4 + 2 * e)]
    run(growing, **options | {"max_epochs": 2})
    run.trainer.save_checkpoint(run.folder / "end.ckpt")
    for name, step in [(2, 2), (3, 3), ("end", 5)]:
        assert run(growing, name, **options) == uninterrupted[step:]
    with pytest.raises(stoker.StateError, match="other data"):
        run(shuffled(12), "end", max_epochs=3)


@pytest.mark.parametrize("kind", ["own fetching", "fetching ahead"])
def test_other_ways_of_fetching_lose_no_batch(run, kind):
    seen = []

    class Model(run.package.LightningModule):
        def configure_optimizers(self):
            return torch.optim.SGD([torch.nn.Parameter(torch.ones(1))], 0.0)

    class Fetching(Model):
        def training_step(self, dataloader_iter):
            seen.append((self.current_epoch, next(dataloader_iter)[0].ids.tolist()))

    class Paired(Model):
        def training_step(self, batch):
            seen.append((self.current_epoch, batch[0].ids.tolist()))

    class Unsized:
        def __iter__(self):
            return iter(range(5))

    trainer = run.package.Trainer(accelerator="cpu", max_epochs=1, barebones=True)
    if kind == "own fetching":
        trainer.fit(Fetching(), shuffled())
    else:
        trainer.fit(Paired(), [shuffled(), Unsized()])
    assert seen == steps_of([0])


def test_a_program_without_stoker_is_left_alone(tmp_path):
    code = """
        import sys, torch, lightning

        class Model(lightning.LightningModule):
            def __init__(self):
                super().__init__()
                self.layer = torch.nn.Linear(1, 1)
            def training_step(self, batch):
                return self.layer(batch).sum()
            def configure_optimizers(self):
                return torch.optim.SGD(self.parameters(), 0.0)

        trainer = lightning.Trainer(accelerator="cpu", max_epochs=2, logger=False)
        trainer.fit(Model(), torch.utils.data.DataLoader(torch.ones(3, 1)))
        trainer.save_checkpoint("end.ckpt")
        report("stoker.compat.callback" in sys.modules)
        report("stoker._native" in sys.modules)
        report("stoker_loaders" in torch.load("end.ckpt"))
        report("convert_input" in vars(trainer.precision_plugin))
    """
    assert run_job(tmp_path, code) == [True, False, False, False]


def test_tensor_parallel_ranks_share_their_batches(tmp_path):
    code = """
        import torch, lightning, stoker
        from lightning.pytorch.strategies import ModelParallelStrategy
        from support import numbers

        class Model(lightning.LightningModule):
            def configure_model(self):
                self.weight = torch.nn.Parameter(torch.ones(1))
            def training_step(self, batch):
                report(batch.ids.tolist())
                return self.weight.sum()
            def configure_optimizers(self):
                return torch.optim.SGD(self.parameters(), 0.0)

        trainer = lightning.Trainer(
            accelerator="cpu", devices=2, strategy=ModelParallelStrategy(1, 2), max_epochs=1,
            logger=False, enable_checkpointing=False,
        )
        trainer.fit(Model(), stoker.Loader(numbers(4), 2))
    """
    assert sorted(run_job(tmp_path, code)) == [[0, 1], [0, 1], [2, 3], [2, 3]]
