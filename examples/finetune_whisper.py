"""Fine-tunes Whisper on a speech manifest, with exact resume.

    python examples/finetune_whisper.py openai/whisper-tiny manifest.jsonl --output tuned
    torchrun --nproc-per-node 8 examples/finetune_whisper.py openai/whisper-small ...

The manifest is NeMo's: each line has `audio_filepath`, `duration` and `text`, and has `offset` if
it is a segment of a longer recording. Stop the script at any time and run it again, on any number
of GPUs: it resumes from its checkpoint. It needs transformers, and Stoker's `media` extra.
"""

import argparse
import os
from pathlib import Path

import torch
import torch.distributed as dist
from transformers import WhisperForConditionalGeneration, WhisperProcessor

import stoker
from stoker import augment

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("model", help="a name on the Hub, or a folder")
parser.add_argument("manifest")
parser.add_argument("--media-root", help="the folder of the recordings, if not the manifest's")
parser.add_argument("--output", type=Path, required=True)
parser.add_argument("--language", default="en", help="for a multilingual model")
parser.add_argument("--batch-size", type=int, default=16, help="utterances in a step on each rank")
parser.add_argument("--epochs", type=int, default=3)
parser.add_argument("--learning-rate", type=float, default=1e-5)
parser.add_argument("--warmup", type=int, default=100, help="steps until the full learning rate")
parser.add_argument("--log-every", type=int, default=10)
parser.add_argument("--save-every", type=int, default=500, help="steps between checkpoints")
parser.add_argument("--stop-at", type=int, help="stop at this step, as a pre-empted job would")
options = parser.parse_args()

device = torch.device("cpu")
if on_gpu := torch.cuda.is_available():
    device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
    torch.cuda.set_device(device)
if distributed := "RANK" in os.environ:
    dist.init_process_group("nccl" if on_gpu else "gloo")
rank = dist.get_rank() if distributed else 0

model = WhisperForConditionalGeneration.from_pretrained(options.model, dtype=torch.float32)
model.to(device).train()
processor = WhisperProcessor.from_pretrained(options.model)
if getattr(model.generation_config, "is_multilingual", False):
    processor.tokenizer.set_prefix_tokens(language=options.language, task="transcribe")

data = stoker.open(options.manifest, media_root=options.media_root)
segment = {"start": "offset", "duration": "duration"} if "offset" in data.features else {}
audio = stoker.Audio(
    16000,
    mono=True,
    **segment,
    spectrogram=stoker.LogMel(model.config.num_mel_bins),
    augment=[augment.Speed(), augment.Gain(), augment.SpecAugment()],
    pad_to=processor.feature_extractor.chunk_length,
)
data = data.decode(audio_filepath=audio).select_columns(["audio_filepath", "text"])
# Damaged files, and utterances of more than 30 s, are replaced with others.
loader = stoker.Loader(
    data.with_format("torch"),
    options.batch_size,
    shuffle=True,
    last="pad",
    on_error="replace",
    device=device,
)

optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad])
stateful, step = {"model": model, "optimizer": optimizer, "loader": loader}, 0
if (checkpoint := options.output / "checkpoint.pt").exists():
    saved = torch.load(checkpoint, map_location=device)
    step = saved["step"]
    for name, component in stateful.items():
        component.load_state_dict(saved[name])
network = torch.nn.parallel.DistributedDataParallel(model) if distributed else model
total_steps = options.epochs * len(loader)


def loss_of(batch: stoker.Batch) -> torch.Tensor:
    longest = model.config.max_target_positions
    tokens = processor.tokenizer(
        batch["text"], padding=True, truncation=True, max_length=longest, return_tensors="pt"
    ).to(device)
    with torch.autocast(device.type, torch.bfloat16, enabled=on_gpu):
        spectrograms, previous = batch["audio_filepath"]["values"], tokens.input_ids[:, :-1]
        logits = network(spectrograms, decoder_input_ids=previous, use_cache=False).logits
    losses = torch.nn.functional.cross_entropy(
        logits.flatten(0, 1).float(), tokens.input_ids[:, 1:].flatten(), reduction="none"
    )
    # Ignore the padding of the text, and the rows that only fill the batch.
    valid = torch.as_tensor(batch.valid, device=device)
    weights = (tokens.attention_mask[:, 1:] * valid[:, None]).flatten()
    return (losses * weights).sum() / weights.sum().clamp(min=1)


def save() -> None:
    if rank == 0:  # The loader's state is the same on every rank.
        options.output.mkdir(parents=True, exist_ok=True)
        states = {name: component.state_dict() for name, component in stateful.items()}
        torch.save(states | {"step": step}, partial := checkpoint.with_suffix(".partial"))
        partial.replace(checkpoint)


while loader.epoch < options.epochs and step != options.stop_at:
    for batch in loader:
        torch.manual_seed(step * 2**16 + rank)  # Dropout then repeats after a resume too.
        share = min((step + 1) / max(options.warmup, 1), max(1 - step / total_steps, 0))
        optimizer.param_groups[0]["lr"] = options.learning_rate * share
        loss = loss_of(batch)
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        step += 1
        if rank == 0 and step % options.log_every == 0:
            print(f"step {step}: loss {loss.item():.4f}", flush=True)
        if step == options.stop_at:
            break
        if step % options.save_every == 0:
            save()
    save()
if rank == 0 and loader.epoch >= options.epochs:
    model.save_pretrained(options.output)
    processor.save_pretrained(options.output)
if distributed:
    dist.destroy_process_group()
