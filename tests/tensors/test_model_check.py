"""Packs in real Hugging Face models: each gives the loss of unpacked documents, or raises."""

import numpy as np
import pytest
import torch

import stoker

pytestmark = pytest.mark.peer

ROWS = [np.random.default_rng(n).integers(1, 50, n).tolist() for n in (5, 9, 2, 7, 12, 3, 6)]
SIZES = {"vocab_size": 50, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
SIZES |= {"num_key_value_heads": 2, "intermediate_size": 32, "initializer_range": 0.3}


def tiny_model(family, attention="eager", **options):
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(0)
    config = AutoConfig.for_model(family, pad_token_id=0, **SIZES, **options)
    return AutoModelForCausalLM.from_config(config, attn_implementation=attention).eval()


def unpacked_loss(model, rows, labels=None):
    """Returns the mean over all targets, with each row run alone."""
    losses = []
    for ids, targets in zip(rows, labels or rows, strict=True):
        logits = model(input_ids=torch.tensor([ids])).logits[0, :-1]
        targets = torch.tensor(targets[1:])
        loss = torch.nn.functional.cross_entropy(logits, targets, reduction="none")
        losses.append(loss[targets != -100])
    return torch.cat(losses).mean().item()


def packs():
    return stoker.open({"input_ids": ROWS}).pack("input_ids", 16, method="best_fit")


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
@pytest.mark.parametrize("family", ["llama", "gpt2", "qwen3", "mistral", "gpt_neox", "opt"])
def test_packed_and_padded_batches_have_the_unpacked_loss(family, attention):
    model = tiny_model(family, attention)
    expected = unpacked_loss(model, ROWS)
    for data in (packs(), stoker.open({"input_ids": ROWS})):
        (batch,) = stoker.Loader(data.with_format("transformers"), 9, last="pad")
        assert model(**batch).loss.item() == pytest.approx(expected, abs=1e-5)


def test_overlapping_packs_have_the_loss_of_their_segments():
    model, data = tiny_model("llama"), stoker.open({"input_ids": ROWS})
    data = data.pack("input_ids", 9, overlap=1)
    segments = [
        pack["input_ids"][pack["segment_ids"] == number].tolist()
        for pack in data
        for number in range(1, pack["segment_ids"].max() + 1)
    ]
    expected = unpacked_loss(model, [segment for segment in segments if len(segment) > 1])
    loss = model(**data.with_format("transformers")[:]).loss
    assert loss.item() == pytest.approx(expected, abs=1e-5)


def test_flash_attention_gets_the_boundaries_of_several_packs(monkeypatch):
    """Only the kernel is replaced, by one that runs each sequence alone on the CPU."""
    from transformers import modeling_flash_attention_utils as flash

    def variable_length_kernel(q, k, v, cu_seqlens_q, cu_seqlens_k):
        parts = (x.transpose(0, 1).split(cu_seqlens_q.diff().tolist(), 1) for x in (q, k, v))
        attend = torch.nn.functional.scaled_dot_product_attention
        outputs = [attend(*part, is_causal=True) for part in zip(*parts, strict=True)]
        return torch.cat(outputs, 1).transpose(0, 1).contiguous()

    kernels = (None, variable_length_kernel, None, None, None), (lambda **options: {}, None)
    monkeypatch.setattr(flash, "lazy_import_flash_attention", lambda *args: kernels)
    model = tiny_model("llama")
    expected = unpacked_loss(model, ROWS)
    model.config._attn_implementation = "flash_attention_2"
    loss = model(**packs().with_format("transformers")[:]).loss
    assert loss.item() == pytest.approx(expected, abs=1e-5)
    with pytest.raises(ValueError, match="would attend across"):
        model(**packs().with_format("torch")[:], use_cache=False)


def test_a_batch_of_fillers_has_no_loss_and_no_gradient():
    data = stoker.open({"input_ids": ROWS[:1]}).with_format("transformers")
    (batch,), model = stoker.Loader(data, 1, rank=1, world_size=2), tiny_model("llama")
    (loss := model(**batch).loss).backward()
    assert loss == 0 and not any(parameter.grad.any() for parameter in model.parameters())


def test_arguments_that_would_cross_documents_are_refused():
    model, plain = tiny_model("llama", "sdpa"), packs().with_format("torch")[:]
    batch = packs().with_format("transformers")[:]
    for call in (model, model.model, torch.compile(model, backend="eager")):
        with pytest.raises(ValueError, match=r'would attend across.*with_format\("transformers"\)'):
            call(**plain)
    for change in ({"use_cache": True}, {"attention_mask": plain["mask"]}):
        with pytest.raises(ValueError, match="would attend across"):
            model(**batch | change)
    expected = model(**batch).logits[plain["mask"]]
    segments = plain["segment_ids"][:, None]
    own_mask = (segments[..., None] == segments[..., None, :]).tril()
    for logits in (
        model(**plain, use_cache=False).logits,
        model(**plain, attention_mask=own_mask).logits,
        torch.compile(model, backend="eager", fullgraph=True)(**batch).logits,
    ):
        torch.testing.assert_close(logits[plain["mask"]], expected)


@pytest.mark.parametrize("family", ["bloom", "mamba", "jamba"])
def test_a_model_that_ignores_boundaries_takes_padded_rows_only(family):
    options = {"attn_layer_period": 2, "attn_layer_offset": 1} if family == "jamba" else {}
    model = tiny_model(family, **options)
    with pytest.raises(ValueError, match="cannot keep the documents of a pack apart"):
        model(**packs().with_format("transformers")[:])
    loss = model(**stoker.open({"input_ids": ROWS}).with_format("transformers")[:]).loss
    assert loss.item() == pytest.approx(unpacked_loss(model, ROWS), abs=1e-4)


def test_a_model_whose_kernels_read_boundaries_is_left_to_its_own_check():
    model = tiny_model("mamba2", num_heads=4, head_dim=16, n_groups=1)
    with pytest.raises(ValueError, match="without `causal_conv1d`"):
        model(**packs().with_format("transformers")[:])


def test_packed_chats_have_the_unpacked_loss_on_a_trained_model():
    from transformers import AutoModelForCausalLM, AutoTokenizer

    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    turns = [
        ["What is the capital of France?", "Paris."],
        ["Name a fruit.", "A pear.", "And a vegetable?", "A leek, which is good in soup."],
        ["What is 2 + 3?", "It is 5."],
        ["Say hello in Japanese.", "こんにちは"],
    ]
    roles = ["user", "assistant"] * 2
    chats = [
        [{"role": role, "content": text} for role, text in zip(roles, texts, strict=False)]
        for texts in turns
    ]
    data = stoker.open({"messages": chats}).tokenize(name, "messages")
    rows, labels = ([row.tolist() for row in data[field]] for field in ("input_ids", "labels"))
    assert rows == AutoTokenizer.from_pretrained(name).apply_chat_template(chats)["input_ids"]
    packed = data.pack(["input_ids", "labels"], 128, method="best_fit")
    (batch,) = stoker.Loader(packed.with_format("transformers"), 2)
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    with torch.no_grad():
        expected = unpacked_loss(model, rows, labels)
        for attention in ("sdpa", "eager"):
            model.set_attn_implementation(attention)
            assert model(**batch).loss.item() == pytest.approx(expected, abs=1e-4)
