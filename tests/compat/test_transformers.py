"""Loaders under the trainers of Hugging Face and TRL, with tiny models on the CPU."""

import importlib

import numpy as np
import pytest
import torch

import stoker

from jobs import run_job

pytestmark = pytest.mark.peer
KINDS = ["lm", "sft", "dpo", "classifier"]


@pytest.fixture(scope="module")
def t():
    return importlib.import_module("trainers")


def shuffled(data, batch_size=2, **options):
    return stoker.Loader(data, batch_size, shuffle=True, **options)


@pytest.mark.parametrize("kind", KINDS)
def test_a_resumed_run_ends_with_the_weights_of_an_uninterrupted_one(t, kind, tmp_path):
    def run(folder, checkpoint=None):
        loader = shuffled(t.dataset(kind))
        options = {"gradient_accumulation_steps": 3, "optim": "adamw_torch", "learning_rate": 0.01}
        trainer = t.make_trainer(kind, tmp_path / folder, loader, dropout=0.2, **options)
        trainer.train(checkpoint and str(tmp_path / "whole" / f"checkpoint-{checkpoint}"))
        assert (trainer.state.global_step, trainer.state.epoch) == (8, 2)
        return t.weights(trainer), loader.stats()["batches"]

    expected, batches = run("whole")
    assert batches == 22
    # An epoch has 11 batches in 4 steps. These are inside an epoch, at its end, and at the run's.
    for step, batches_left in ((2, 16), (4, 11), (7, 2), (8, 0)):
        weights, batches = run("resumed", step)
        assert torch.equal(weights, expected) and batches == batches_left


@pytest.mark.parametrize("kind", KINDS)
def test_training_matches_the_library_on_its_own_data_loader(t, kind, tmp_path):
    import datasets
    import transformers

    data = t.dataset("sft" if kind == "lm" else kind)
    trainer = t.make_trainer(kind, tmp_path, stoker.Loader(data, 4, last="pad"), save_strategy="no")
    trainer.train()

    rows = [{name: value.tolist() for name, value in row.items()} for row in data.with_format()]
    options = {"per_device_train_batch_size": 4, "train_sampling_strategy": "sequential"}
    reference = t.make_trainer(
        kind, tmp_path, stoker.Loader(data, 1), save_strategy="no", **options
    )
    if kind == "lm":
        padder = t.make_trainer("sft", tmp_path, stoker.Loader(data, 1)).processing_class
        reference.data_collator = transformers.DataCollatorForSeq2Seq(padder)
    if kind == "dpo":  # TRL shares a prompt between the sides, so each side is collated alone.
        collate = reference.data_collator

        def collate_sides(pairs):
            sides = [pair[side] for side in ("chosen_ids", "rejected_ids") for pair in pairs]
            split = [{"prompt_ids": x[:2], "chosen_ids": x[2:], "rejected_ids": []} for x in sides]
            return {name: value[: len(sides)] for name, value in collate(split).items()}

        reference.data_collator = collate_sides
        rows = [
            {"chosen_ids": row["chosen_input_ids"], "rejected_ids": row["rejected_input_ids"]}
            for row in rows
        ]
    reference.train_dataset = datasets.Dataset.from_list(rows)
    reference.train()
    torch.testing.assert_close(t.weights(trainer), t.weights(reference), atol=1e-5, rtol=0)


@pytest.mark.parametrize(
    ("options", "steps"), [({"max_steps": 13}, 13), ({"num_train_epochs": 1.5}, 9)]
)
def test_a_run_of_steps_or_of_a_fraction_of_epochs_resumes(t, tmp_path, options, steps):
    def run(checkpoint=None, batch_size=4, **more):
        loader = shuffled(t.dataset("lm"), batch_size)
        folder = tmp_path / ("resumed" if checkpoint else "whole")
        trainer = t.make_trainer("lm", folder, loader, **options, **more)
        assert trainer.train(checkpoint).global_step == steps
        return t.weights(trainer)

    expected = run()
    for step in (3, 7, steps):
        checkpoint = str(tmp_path / "whole" / f"checkpoint-{step}")
        assert torch.equal(run(checkpoint), expected)
        torch.testing.assert_close(run(checkpoint, 2, gradient_accumulation_steps=2), expected)


def test_a_run_resumed_with_another_batch_size_ends_with_the_data(t, tmp_path):
    t.make_trainer("lm", tmp_path, shuffled(t.dataset("lm"), 2)).train()
    loader = shuffled(t.dataset("lm"), 5)
    trainer = t.make_trainer("lm", tmp_path / "more", loader)
    assert trainer.train(str(tmp_path / "checkpoint-3")).global_step == 3 + 3 + 5
    assert loader.stats()["samples"] == 2 * 21 - 6 and trainer.lr_scheduler.get_last_lr()[0] == 0


def test_epochs_of_different_lengths_are_run_to_their_ends_and_resume(t, tmp_path):
    def run(folder, checkpoint=None):
        loader = shuffled(t.dataset("sft", 40), stoker.Budget("input_ids", 20, window=7))
        options = {"gradient_accumulation_steps": 2, "num_train_epochs": 4, "save_steps": 10}
        trainer = t.make_trainer("sft", tmp_path / folder, loader, **options)
        assert trainer.train(checkpoint).global_step == trainer.state.max_steps
        return t.weights(trainer), loader

    expected, loader = run("whole")
    assert loader.stats()["samples"] == 4 * 40
    assert len({loader.set_epoch(epoch) or len(loader) for epoch in range(4)}) > 1
    assert torch.equal(run("resumed", str(tmp_path / "whole" / "checkpoint-10"))[0], expected)


def test_other_data_is_refused_unless_its_position_is_ignored(t, tmp_path):
    t.make_trainer("lm", tmp_path, shuffled(t.dataset("lm")), max_steps=2).train()
    other = shuffled(t.dataset("lm", 9))
    with pytest.raises(stoker.StateError, match="ignore_data_skip"):
        t.make_trainer("lm", tmp_path, other, max_steps=4).train(True)
    trainer = t.make_trainer("lm", tmp_path, other, max_steps=4, ignore_data_skip=True)
    assert trainer.train(True).global_step == 4 and other.state_dict()["position"] == 4


def test_evaluating_on_the_training_loader_or_training_again_changes_no_order(t, tmp_path):
    def run(**options):
        loader = shuffled(t.dataset("lm"), 4)
        trainer = t.make_trainer(
            "lm",
            tmp_path,
            loader,
            save_strategy="no",
            arguments={"eval_dataset": loader},
            **options,
        )
        trainer.train()
        return trainer, loader

    (plain, _), (trainer, loader) = run(), run(eval_strategy="steps", eval_steps=2)
    assert torch.equal(t.weights(plain), t.weights(trainer))
    assert trainer.train().global_step == 12 and loader.epoch == 2


@pytest.mark.parametrize("kind", KINDS)
def test_the_evaluation_loss_is_the_same_for_any_batches(t, kind, tmp_path):
    data = t.dataset(kind)
    trainer = t.make_trainer(kind, tmp_path, shuffled(data), max_steps=2, save_strategy="no")
    trainer.train()
    metrics = trainer.evaluate(
        {
            "whole": stoker.Loader(data, 21),
            "short": stoker.Loader(data, 8),
            "padded": shuffled(data, 10, last="pad"),
        }
    )
    losses = [metrics[f"eval_{name}_loss"] for name in ("whole", "short", "padded")]
    expected = losses[0] if kind == "dpo" else trainer.model(**data[:]).loss.item()
    assert losses == pytest.approx([expected] * 3, abs=1e-5)


def test_metrics_and_predictions_are_in_the_order_of_the_dataset(t, tmp_path):
    data, seen = t.dataset("classifier"), []
    arguments = {"compute_metrics": lambda results: seen.append(results) or {}}
    trainer = t.make_trainer(
        "classifier", tmp_path, None, arguments=arguments, include_for_metrics=["inputs", "loss"]
    )
    output = trainer.predict(shuffled(data, 8, last="pad"))
    expected = trainer.model(**data[:]).logits.detach().numpy()
    for results in (output, seen[0]):
        np.testing.assert_allclose(results.predictions, expected, atol=1e-5)
        assert results.label_ids.tolist() == data["labels"].tolist()
    assert seen[0].inputs.tolist() == data["input_ids"].tolist() and len(seen[0].losses) == 21


@pytest.mark.parametrize(
    ("kind", "data_format", "options", "message"),
    [
        ("lm", "numpy", {}, "needs tensors"),
        ("lm", "transformers", {"auto_find_batch_size": True}, "sets the batch size"),
        ("sft", "torch", {}, r'with_format\("transformers"\)'),
        ("sft", "transformers", {"packing": True}, "call pack"),
        ("dpo", "transformers", {}, "needs preference pairs"),
        ("dpo", "transformers", {"precompute_ref_log_probs": True}, "does not apply"),
    ],
)
def test_what_cannot_work_is_refused(t, tmp_path, kind, data_format, options, message):
    loader = stoker.Loader(t.dataset("lm").with_format(data_format), 2)
    with pytest.raises(ValueError, match=message):
        t.make_trainer(kind, tmp_path, loader, **options).train()


TWO_RANKS = """
    import gc, threading, torch.distributed, stoker, trainers as t

    for kind in t.KINDS:
        def run(folder, checkpoint=None):
            loader = stoker.Loader(t.dataset(kind), 2, shuffle=True)
            trainer = t.make_trainer(kind, folder, loader, gradient_accumulation_steps=2)
            trainer.train(checkpoint)
            torch.distributed.barrier()
            return trainer

        whole, resumed = run(kind), run("resumed", f"{kind}/checkpoint-2")
        assert torch.equal(t.weights(whole), t.weights(resumed))
        results = {"weights": t.weights(whole).tolist()}
        for count in (21, 23):  # One rank's last batch is a filler, or is shorter.
            output = whole.predict(stoker.Loader(t.dataset(kind, count), 2))
            results[count] = output.metrics["test_loss"]
            if kind != "dpo":
                results[f"labels {count}"] = output.label_ids.tolist()
        if whole.is_world_process_zero():
            report(results)
    assert not [thread for thread in threading.enumerate() if "stoker" in thread.name]
    # If the models still hold the process group at exit, gloo's threads can abort the process.
    del whole, resumed
    gc.collect()
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()
"""


def test_two_ranks_train_resume_and_predict_as_one_does(t, tmp_path):
    for kind, results in zip(KINDS, run_job(tmp_path, TWO_RANKS, ranks=2), strict=True):
        for checkpoint in (None, str(tmp_path / kind / "checkpoint-2")):
            loader = shuffled(t.dataset(kind), 4)
            trainer = t.make_trainer(kind, tmp_path / "one", loader, gradient_accumulation_steps=2)
            trainer.train(checkpoint)
            torch.testing.assert_close(t.weights(trainer), torch.tensor(results["weights"]))
        for count in (21, 23):
            output = trainer.predict(stoker.Loader(t.dataset(kind, count), 30))
            assert results[str(count)] == pytest.approx(output.metrics["test_loss"], abs=1e-5)
            assert kind == "dpo" or results[f"labels {count}"] == output.label_ids.tolist()
