"""Fine-tunes a Hugging Face model on packed chats with TRL, and resumes exactly.

    python examples/finetune_chat.py HuggingFaceTB/SmolLM2-135M-Instruct chats.jsonl --output tuned

Each row needs a field `messages`, and the model learns only the assistant's turns. Stop the script
at any time and run it again, also under torchrun: it goes on from its last checkpoint.
It needs Stoker's `tokenize` and `trl` extras.
"""

import argparse
from pathlib import Path

import torch
from trl import SFTConfig

import stoker
from stoker.compat.transformers import SFTTrainer

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("model", help="a name on the Hub, or a folder")
parser.add_argument("chats", help="a file, folder, pattern or URL")
parser.add_argument("--validation", help="chats on which to report the loss after each epoch")
parser.add_argument("--output", type=Path, required=True)
parser.add_argument("--length", type=int, default=2048, help="tokens in a pack")
parser.add_argument("--batch-size", type=int, default=2, help="packs in a step on each rank")
parser.add_argument("--epochs", type=float, default=1)
parser.add_argument("--save-every", type=int, default=100, help="steps between checkpoints")
options = parser.parse_args()


def loader_of(path, shuffle):
    chats = stoker.open(path).tokenize(options.model, "messages")
    packs = chats.pack(
        ["input_ids", "labels"], options.length, method="best_fit", overlong="truncate"
    )
    return stoker.Loader(packs.with_format("transformers"), options.batch_size, shuffle=shuffle)


trainer = SFTTrainer(
    options.model,
    SFTConfig(
        str(options.output),
        num_train_epochs=options.epochs,
        save_steps=options.save_every,
        eval_strategy="epoch" if options.validation else "no",
        bf16=torch.cuda.is_available(),
    ),
    train_dataset=loader_of(options.chats, shuffle=True),
    eval_dataset=loader_of(options.validation, shuffle=False) if options.validation else None,
)
trainer.train(resume_from_checkpoint=any(options.output.glob("checkpoint-*")))
trainer.save_model()
