"""Compares the GPU decoder with the CPU one. Without a GPU, it uses nvImageCodec's CPU backend."""

import io
import sys

import numpy as np
import PIL.Image
import pytest
import torch

import stoker

from support import comparable, picture, write_tar

pytest.importorskip("nvidia.nvimgcodec", reason="nvImageCodec is not made for this platform")
from stoker.features.image import nvjpeg

NORMALIZATION = {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}
GEOMETRIES = [
    {"size": (40, 56), "crop": "random", "flip": 0.5},
    {"size": 32, "resize": 40, "crop": "center"},
    {"size": (300, 17), "flip": 1},
    {"crop": (3, 5, 30, 21)},
    {"resize": 25, "flip": 0.5},
    {},
    {"size": (40, 56), "crop": "random", "vflip": 0.5, "interpolation": "bicubic"},
    {"size": 64, "fit": "pad", "fill": (9, 99, 199), "flip": 0.5, "interpolation": "lanczos"},
    {"size": (31, 47), "vflip": 0.5, "flip": 0.5, "interpolation": "nearest"},
    {"size": (90, 70), "crop": stoker.ScaleJitter(), "fill": 114, "vflip": 0.5},
    {"size": 90, "crop": stoker.FixedCrop(8), "vflip": 0.5},
]


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request, monkeypatch):
    monkeypatch.setattr(nvjpeg, "_has_gpu", lambda: request.param == "cuda")
    return request.param


def reencode(data, mode, **options):
    PIL.Image.open(io.BytesIO(data)).convert(mode).save(file := io.BytesIO(), "JPEG", **options)
    return file.getvalue()


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    """JPEGs of odd sizes, with every subsampling and orientation, then four CPU-only files."""
    files = []
    for number in range(24):
        exif = PIL.Image.Exif()
        exif[274] = number % 8 + 1  # The orientation tag.
        size = 67 + 29 * number, 151 - 4 * number
        files.append(picture(number, size, quality=95, subsampling=number % 3, exif=exif))
    files.append(reencode(files[0], "L"))
    files += [reencode(files[0], "CMYK"), reencode(files[0], "RGB", progressive=True)]
    files += [picture(1, (90, 70), "PNG"), picture(2, (90, 70), "WEBP")]
    members = {f"{number:02}.jpg": data for number, data in enumerate(files)}
    return stoker.open(write_tar(tmp_path_factory.mktemp("mixed") / "x.tar", members))


def load(data, decoder, device=None, batch_size=100, format="torch", on_error="raise", **options):
    image = stoker.Image(decoder=decoder, return_crop=True, dct_scaling=False, **options)
    data = data.decode({next(n for n in data.features if n != "__key__"): image}).with_format(
        format
    )
    return list(stoker.Loader(data, batch_size, device=device, on_error=on_error))


def mean_differences(ours, theirs):
    assert [(a.shape, a.dtype) for a in ours] == [(b.shape, b.dtype) for b in theirs]
    return [
        float((a.cpu().float() - b.float()).abs().mean()) for a, b in zip(ours, theirs, strict=True)
    ]


@pytest.mark.parametrize("options", GEOMETRIES, ids=str)
def test_mixed_batches_match_the_cpu_decoder(mixed, device, options, monkeypatch):
    (theirs,) = (batch["jpg"] for batch in load(mixed, "auto", **options))
    fallbacks, decode = [], nvjpeg.cpu.decode
    monkeypatch.setattr(
        nvjpeg.cpu, "decode", lambda f, *rest: fallbacks.append(len(f)) or decode(f, *rest)
    )
    (ours,) = (batch["jpg"] for batch in load(mixed, "nvjpeg", device, **options))
    assert fallbacks == [4]
    assert comparable([ours["crop"], ours["flip"]]) == comparable([theirs["crop"], theirs["flip"]])
    assert all(image.device.type == device and image.is_contiguous() for image in ours["image"])
    differences = mean_differences(ours["image"], theirs["image"])
    # The GPU's inverse DCT and chroma upsampling are not libjpeg's.
    assert max(differences) < (0.5 if device == "cpu" else 2) and differences[-4:] == [0] * 4


@pytest.mark.parametrize("format", ["torch", "numpy"])
def test_batches_of_one_shape_are_tensors(mixed, device, format):
    size = stoker.AspectSizes(pixels=32 * 32, multiple=8)
    ours, theirs = (
        [torch.as_tensor(batch["jpg"]["image"]) for batch in batches]
        for batches in (load(mixed, d, None, 4, format, size=size) for d in ("nvjpeg", "auto"))
    )
    assert max(mean_differences(ours, theirs)) < 2


@pytest.mark.parametrize("options", [GEOMETRIES[0], GEOMETRIES[7]], ids=str)
def test_pixels_do_not_depend_on_the_batch(mixed, device, options):
    def pixels(batch_size):
        batches = load(mixed, "nvjpeg", device, batch_size, **options)
        return torch.cat([batch["jpg"]["image"] for batch in batches])

    assert torch.equal(pixels(100), pixels(1)) and torch.equal(pixels(100), pixels(7))


@pytest.mark.parametrize(
    "options", [NORMALIZATION, {"dtype": "float16"}, {"dtype": "uint16"}, {"mode": "L"}]
)
@pytest.mark.parametrize("format", ["torch", "numpy"])
def test_dtypes_modes_and_layouts(mixed, device, options, format):
    ours, theirs = (
        torch.as_tensor(
            load(mixed, decoder, format=format, **GEOMETRIES[0], **options)[0]["jpg"]["image"]
        )
        for decoder in ("nvjpeg", "auto")
    )
    span = theirs.float().max() - theirs.float().min()
    assert max(mean_differences(ours, theirs)) < span * 2 / 255


def test_bad_samples_follow_on_error(tmp_path, device):
    good = picture(0, (400, 300), quality=95)
    files = [
        good,
        good[:-300],
        b"",
        good + b"trailing bytes",
        good[:200],
        picture(1, (20, 20)),
        good,
    ]
    data = stoker.open(write_tar(tmp_path / "x.tar", {f"{n}.jpg": f for n, f in enumerate(files)}))
    options = {"crop": (0, 0, 32, 32), "size": 16}
    with pytest.raises(stoker.DataError, match=r"key '1', field 'jpg'.*truncated"):
        load(data, "nvjpeg", device, **options)
    for on_error in ("skip", "replace"):
        ours, theirs = (
            load(data, name, device, on_error=on_error, **options)[0] for name in ("nvjpeg", "auto")
        )
        assert comparable([ours.ids, ours.valid]) == comparable([theirs.ids, theirs.valid])
        assert max(mean_differences(ours["jpg"]["image"], theirs["jpg"]["image"].cpu())) < 2


def test_rows_and_empty_batches_outside_a_loader(mixed, device):
    data = mixed.decode(jpg=stoker.Image(size=8, decoder="nvjpeg")).with_format("torch")
    assert (data[0]["jpg"].shape, data[0]["jpg"].device.type) == ((3, 8, 8), device)
    assert data[:0]["jpg"].shape == (0, 3, 8, 8)


def test_real_photos(shared, device):
    data = stoker.open(shared / "imagenet").select(slice(60))
    ours, theirs = (
        load(data, decoder, size=224, crop="random")[0]["image"]["image"]
        for decoder in ("nvjpeg", "auto")
    )
    differences = mean_differences(ours, theirs)
    print(f"mean {np.mean(differences):.2f}, worst {max(differences):.2f} levels on {device}")
    assert np.mean(differences) < 1


def test_the_error_names_a_missing_library(mixed, monkeypatch):
    monkeypatch.setitem(sys.modules, "nvidia.nvimgcodec", None)
    with pytest.raises(ImportError, match=r"nvimgcodec.*'nvjpeg' extra"):
        load(mixed, "nvjpeg", on_error="skip")


def fail_decoding(monkeypatch, should_fail):
    """Makes the decoder return None for the files for which `should_fail` is true."""
    decode = nvjpeg._decode_regions

    def fake(codec, files, *rest):
        crops = decode(codec, files, *rest)
        return [
            None if should_fail(file) else crop for file, crop in zip(files, crops, strict=True)
        ]

    monkeypatch.setattr(nvjpeg, "_decode_regions", fake)


def test_lack_of_memory_never_causes_a_cpu_fallback(mixed, device, monkeypatch):
    (expected,) = load(mixed, "nvjpeg", device, size=24)
    freed = []
    monkeypatch.setattr(torch.cuda, "empty_cache", lambda: freed.append(True))
    fail_decoding(monkeypatch, lambda file: not freed)
    (batch,) = load(mixed, "nvjpeg", device, size=24)
    assert freed and torch.equal(batch["jpg"]["image"], expected["jpg"]["image"])
    fail_decoding(monkeypatch, lambda file: True)
    with pytest.raises(MemoryError, match="out of memory"):
        load(mixed, "nvjpeg", device, on_error="skip", size=24)


def test_a_failed_allocation_of_the_results_is_retried(mixed, device, monkeypatch):
    from nvidia.nvimgcodec import Decoder

    (expected,) = load(mixed, "nvjpeg", device, size=24)
    freed, decode = [], Decoder.decode

    def decode_if_freed(*arguments, **options):
        if not freed:
            raise RuntimeError("cudaMallocAsync failed")
        return decode(*arguments, **options)

    monkeypatch.setattr(Decoder, "decode", decode_if_freed)
    monkeypatch.setattr(torch.cuda, "empty_cache", lambda: None)
    with pytest.raises(MemoryError, match="out of memory"):
        load(mixed, "nvjpeg", device, on_error="skip", size=24)
    monkeypatch.setattr(torch.cuda, "empty_cache", lambda: freed.append(True))
    (batch,) = load(mixed, "nvjpeg", device, size=24)
    assert torch.equal(batch["jpg"]["image"], expected["jpg"]["image"])


def test_a_file_that_the_decoder_always_refuses_goes_to_the_cpu(mixed, device, monkeypatch):
    unsupported = mixed.decode(jpg=stoker.Raw())[3]["jpg"]
    fail_decoding(monkeypatch, lambda file: file == unsupported)
    ours, theirs = (load(mixed, name, device, size=24)[0]["jpg"] for name in ("nvjpeg", "auto"))
    assert torch.equal(ours["image"][3], theirs["image"][3])


def test_no_copy_to_the_device_blocks(mixed, device, monkeypatch):
    copy, blocking = torch.Tensor.to, []

    def watched(tensor, target=None, *rest, **options):
        if isinstance(target, torch.device):
            blocking.append(not options.get("non_blocking"))
        return copy(tensor, target, *rest, **options)

    monkeypatch.setattr(torch.Tensor, "to", watched)
    mixed.decode(jpg=stoker.Image(size=8, decoder="nvjpeg", **NORMALIZATION))[:]
    assert len(blocking) > 3 and not any(blocking)
