"""Tiny models and data for the tests of Hugging Face's trainers, in this process or in a job."""

import numpy as np
import tokenizers
import torch
import transformers
import trl

import stoker
from stoker.compat.transformers import DPOTrainer, SFTTrainer, Trainer

KINDS = ["lm", "sft", "dpo", "classifier"]


def tiny_model(kind, dropout=0.0):
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config = transformers.LlamaConfig(
        vocab_size=40, num_hidden_layers=1, attention_dropout=dropout, pad_token_id=0, **sizes
    )
    config.initializer_range = 0.3
    if kind == "classifier":
        model = transformers.LlamaForSequenceClassification(config)
        model.accepts_loss_kwargs = False  # It takes `num_items_in_batch`, but ignores it.
        return model
    return transformers.LlamaForCausalLM(config)


def dataset(kind, count=21):
    """Returns `count` rows. Those of "lm" are packs, and those of "sft" are padded."""
    rng = np.random.default_rng(0)

    def rows(count=count):
        return [rng.integers(1, 40, size).tolist() for size in rng.integers(3, 9, count)]

    def labelled(ids, prefix=""):
        return {f"{prefix}input_ids": ids, f"{prefix}labels": [[-100, -100, *x[2:]] for x in ids]}

    if kind == "classifier":
        fields = {
            "input_ids": rng.integers(1, 40, (count, 4)),
            "labels": rng.integers(2, size=count),
        }
        return stoker.open(fields).with_format("torch")
    if kind == "lm":
        data = stoker.open({"input_ids": rows(4 * count)}).pack("input_ids", 12)
        return data.select(range(count)).with_format("transformers")
    fields = labelled(rows(), "chosen_") | labelled(rows(), "rejected_")
    return stoker.open(fields if kind == "dpo" else labelled(rows())).with_format("transformers")


def make_trainer(kind, folder, loader, *, dropout=0.0, arguments=None, **options):
    """Returns a trainer that uses plain SGD, so that a wrong scale of the loss shows."""
    defaults = {"use_cpu": True, "bf16": False, "report_to": [], "disable_tqdm": True}
    defaults |= {"optim": "sgd", "learning_rate": 0.1, "max_grad_norm": 0, "save_steps": 1}
    defaults |= {"num_train_epochs": 2, "logging_strategy": "no"}
    options = {"output_dir": str(folder), **defaults, **options}
    arguments = {"train_dataset": loader, **(arguments or {})}
    model = tiny_model(kind, dropout)
    if kind in ("lm", "classifier"):
        return Trainer(model, transformers.TrainingArguments(**options), **arguments)
    words = tokenizers.models.WordLevel({str(n): n for n in range(40)}, "0")
    arguments["processing_class"] = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer(words), pad_token="0", eos_token="1"
    )
    if kind == "sft":
        return SFTTrainer(model, trl.SFTConfig(**options), **arguments)
    return DPOTrainer(model, tiny_model(kind), trl.DPOConfig(**options), **arguments)


def weights(trainer):
    return torch.cat([parameter.detach().ravel() for parameter in trainer.model.parameters()])
