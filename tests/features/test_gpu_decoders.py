"""Compares the GPU decoders with the CPU's.

Without a GPU, nvjpeg uses nvImageCodec's CPU backend, and rocjpeg a library that the tests compile.
"""

import ctypes
import io
import subprocess
import sys
from pathlib import Path

import numpy as np
import PIL.Image
import pytest
import torch

import stoker
from stoker.features.image import gpu
from stoker.features.image.gpu_backend import Failure
from stoker.features.image.nvjpeg import NvJpeg

from support import comparable, picture, write_tar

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


@ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_void_p)
def decode_ycbcr(data, length, pixels):
    try:
        image = PIL.Image.open(io.BytesIO(ctypes.string_at(data, length)))
        is_rgb = image.info.get("adobe_transform") == 0  # The hardware takes it for YCbCr.
        image.draft("RGB" if is_rgb else "YCbCr", image.size)
        decoded = (image if is_rgb else image.convert("YCbCr")).tobytes()
    except OSError:
        return False
    ctypes.memmove(pixels, decoded, len(decoded))
    return True


@pytest.fixture(scope="module")
def rocm(tmp_path_factory):
    folder = tmp_path_factory.mktemp("rocm")
    (folder / "lib").mkdir()
    source, path = Path(__file__).with_name("rocjpeg_library.c"), folder / "lib/librocjpeg.so.1"
    subprocess.run(["cc", "-shared", "-fPIC", "-O1", "-o", path, source], check=True)
    library = ctypes.CDLL(path)
    address = ctypes.cast(decode_ycbcr, ctypes.c_void_p).value
    ctypes.c_void_p.in_dll(library, "decode_ycbcr").value = address
    return folder, library


@pytest.fixture
def amd(rocm, monkeypatch):
    """Puts the test library in the place of an AMD GPU. `amd(name)` is one of its variables."""
    monkeypatch.setenv("ROCM_PATH", str(rocm[0]))
    monkeypatch.setattr(gpu, "_gpu_maker", lambda: "AMD")
    monkeypatch.setattr(gpu, "_current_device", lambda: torch.device("cpu"))
    monkeypatch.setattr(gpu, "_backends", {})
    return lambda name: ctypes.c_int.in_dll(rocm[1], name)


def needs_nvimgcodec():
    pytest.importorskip("nvidia.nvimgcodec", reason="nvImageCodec is not made for this platform")


@pytest.fixture(params=["nvjpeg", "rocjpeg", pytest.param("gpu", marks=pytest.mark.gpu)])
def decoder(request, monkeypatch):
    if request.param == "rocjpeg":
        request.getfixturevalue("amd")
    elif request.param == "nvjpeg":
        needs_nvimgcodec()
        monkeypatch.setattr(gpu, "_gpu_maker", lambda: None)
        monkeypatch.setattr(gpu, "_current_device", lambda: torch.device("cpu"))
    return request.param


@pytest.fixture
def device(decoder):
    return "cuda" if decoder == "gpu" else "cpu"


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
def test_mixed_batches_match_the_cpu_decoder(mixed, decoder, device, options, monkeypatch):
    (theirs,) = (batch["jpg"] for batch in load(mixed, "auto", **options))
    load(mixed.select([0]), decoder, device)  # The first use runs the check.
    fallbacks, decode = [], gpu.cpu.decode
    monkeypatch.setattr(
        gpu.cpu, "decode", lambda f, *rest: fallbacks.append(len(f)) or decode(f, *rest)
    )
    (ours,) = (batch["jpg"] for batch in load(mixed, decoder, device, **options))
    # rocJPEG also leaves two pictures that are under 64 pixels high.
    assert fallbacks == [4 + 2 * (gpu._gpu_maker() == "AMD")]
    assert comparable([ours["crop"], ours["flip"]]) == comparable([theirs["crop"], theirs["flip"]])
    assert all(image.device.type == device and image.is_contiguous() for image in ours["image"])
    differences = mean_differences(ours["image"], theirs["image"])
    # The GPU's inverse DCT and chroma upsampling are not libjpeg's.
    assert max(differences) < (0.5 if device == "cpu" else 2) and differences[-4:] == [0] * 4


@pytest.mark.parametrize("format", ["torch", "numpy"])
def test_batches_of_one_shape_are_tensors(mixed, decoder, device, format):
    size = stoker.AspectSizes(pixels=32 * 32, multiple=8)
    ours, theirs = (
        [torch.as_tensor(batch["jpg"]["image"]) for batch in batches]
        for batches in (load(mixed, d, None, 4, format, size=size) for d in (decoder, "auto"))
    )
    assert max(mean_differences(ours, theirs)) < 2


@pytest.mark.parametrize("options", [GEOMETRIES[0], GEOMETRIES[7]], ids=str)
def test_pixels_do_not_depend_on_the_batch(mixed, decoder, device, options):
    def pixels(batch_size):
        batches = load(mixed, decoder, device, batch_size, **options)
        return torch.cat([batch["jpg"]["image"] for batch in batches])

    assert torch.equal(pixels(100), pixels(1)) and torch.equal(pixels(100), pixels(7))


@pytest.mark.parametrize(
    "options", [NORMALIZATION, {"dtype": "float16"}, {"dtype": "uint16"}, {"mode": "L"}]
)
@pytest.mark.parametrize("format", ["torch", "numpy"])
def test_dtypes_modes_and_layouts(mixed, decoder, device, options, format):
    ours, theirs = (
        torch.as_tensor(
            load(mixed, name, format=format, **GEOMETRIES[0], **options)[0]["jpg"]["image"]
        )
        for name in (decoder, "auto")
    )
    span = theirs.float().max() - theirs.float().min()
    assert max(mean_differences(ours, theirs)) < span * 2 / 255


def test_bad_samples_follow_on_error(tmp_path, decoder, device):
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
        load(data, decoder, device, **options)
    for on_error in ("skip", "replace"):
        ours, theirs = (
            load(data, name, device, on_error=on_error, **options)[0] for name in (decoder, "auto")
        )
        assert comparable([ours.ids, ours.valid]) == comparable([theirs.ids, theirs.valid])
        assert max(mean_differences(ours["jpg"]["image"], theirs["jpg"]["image"].cpu())) < 2


def test_rows_and_empty_batches_outside_a_loader(mixed, decoder, device):
    data = mixed.decode(jpg=stoker.Image(size=8, decoder=decoder)).with_format("torch")
    assert (data[0]["jpg"].shape, data[0]["jpg"].device.type) == ((3, 8, 8), device)
    assert data[:0]["jpg"].shape == (0, 3, 8, 8)


def test_real_photos(shared, decoder, device):
    data = stoker.open(shared / "imagenet").select(slice(60))
    ours, theirs = (
        load(data, name, size=224, crop="random")[0]["image"]["image"] for name in (decoder, "auto")
    )
    differences = mean_differences(ours, theirs)
    print(f"mean {np.mean(differences):.2f}, worst {max(differences):.2f} levels on {device}")
    assert np.mean(differences) < 1


def test_the_error_names_a_missing_library(mixed, amd, monkeypatch, tmp_path):
    monkeypatch.setattr("stoker.features.image.rocjpeg._LIBRARY", "librocjpeg.so.absent")
    with pytest.raises(ImportError, match=r"rocJPEG 1\.11.*ROCM_PATH"):
        load(mixed, "rocjpeg", on_error="skip")
    monkeypatch.setattr(gpu, "_gpu_maker", lambda: None)
    monkeypatch.setitem(sys.modules, "nvidia.nvimgcodec", None)
    with pytest.raises(ImportError, match=r"nvimgcodec.*'nvjpeg' extra"):
        load(mixed, "nvjpeg", on_error="skip")


def test_gpu_takes_what_is_present_and_the_others_need_their_own(mixed, amd, monkeypatch):
    expected = comparable(load(mixed, "rocjpeg", size=24))
    assert comparable(load(mixed, "gpu", size=24)) == expected
    with pytest.raises(ValueError, match="cannot use an AMD GPU"):
        load(mixed, "nvjpeg")
    monkeypatch.setattr(gpu, "_gpu_maker", lambda: None)
    on_cpu = comparable(load(mixed, "auto", size=24))
    assert comparable(load(mixed, "gpu", size=24)) == on_cpu != expected
    with pytest.raises(ValueError, match="finds no GPU"):
        load(mixed, "rocjpeg", on_error="skip")
    needs_nvimgcodec()
    monkeypatch.setattr(gpu, "_gpu_maker", lambda: "NVIDIA")
    assert isinstance(gpu._backend("gpu"), NvJpeg)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("one_crop_for_all", r"wrongly in a batch.*before 1\.1 "),
        ("uses_bt709", r"wrong colours.*BT\.709"),
        ("shifts_crops", "wrong pixels.*off by a mean of"),
        ("has_no_engine", "cannot start.*NOT_INITIALIZED"),
        ("max_side", "refuses a .* test picture"),
    ],
)
def test_a_faulty_library_is_refused_on_first_use(mixed, amd, monkeypatch, fault, message):
    monkeypatch.setattr(amd(fault), "value", 1)
    for _ in range(2):
        with pytest.raises(ValueError, match=message):
            load(mixed, "rocjpeg", on_error="skip", size=24)


def test_nvimagecodec_is_checked_too(mixed, monkeypatch):
    needs_nvimgcodec()
    decode = NvJpeg.decode_regions
    monkeypatch.setattr(gpu, "_backends", {})
    monkeypatch.setattr(NvJpeg, "decode_regions", lambda *a: [c.flip(2) for c in decode(*a)])
    with pytest.raises(ValueError, match="nvImageCodec gives wrong colours"):
        load(mixed, "nvjpeg", size=24)


def test_rocjpeg_decodes_in_batches_and_leaves_what_it_cannot_do(amd, monkeypatch, tmp_path):
    monkeypatch.setattr(amd("largest_batch"), "value", 0)
    monkeypatch.setattr(amd("max_side"), "value", 250)
    files = [picture(n, (100 + n, 90)) for n in range(14)]
    files += [picture(0, (300, 90)), reencode(files[0], "RGB", keep_rgb=True)]
    members = {f"{number:02}.jpg": data for number, data in enumerate(files)}
    data = stoker.open(write_tar(tmp_path / "x.tar", members))
    ours, theirs = (load(data, d, size=24)[0]["jpg"]["image"] for d in ("rocjpeg", "auto"))
    differences = mean_differences(ours, theirs)
    assert 0 < max(differences) < 0.5 and differences[-2:] == [0, 0]
    assert amd("largest_batch").value == 7
    monkeypatch.setattr(amd("is_out_of_memory"), "value", 1)
    with pytest.raises(MemoryError, match="rocJPEG cannot decode even a blank"):
        load(data, "rocjpeg", on_error="skip", size=24)


def test_boxes_follow_and_augmentation_is_refused(mixed, decoder, device):
    def load_boxes(name):
        image = stoker.Image(size=32, crop="random", flip=0.5, decoder=name)
        files = mixed.decode(jpg=stoker.Raw())["jpg"][:8]
        data = stoker.open({"image": files, "boxes": [[[9.0, 9, 60, 60]]] * 8})
        data = data.decode(image=image, boxes=stoker.Boxes(follow="image", format="xyxy"))
        return comparable([batch["boxes"] for batch in stoker.Loader(data, 4)])

    assert load_boxes(decoder) == load_boxes("auto")
    with pytest.raises(ValueError, match=f"augment runs on the CPU.*{decoder}"):
        stoker.Image(decoder=decoder, augment=[stoker.augment.Erase()])
    with pytest.raises(ValueError, match=f"Views decodes on the CPU.*{decoder}"):
        stoker.Views([stoker.Image(decoder=decoder)])


def fail_decoding(monkeypatch, decoder, should_fail):
    """Makes the decoder fail on the files for which `should_fail` is true."""
    backend = gpu._backend(decoder)
    decode = backend.decode_regions

    def fake(files, corners):
        pairs = zip(files, decode(files, corners), strict=True)
        return [Failure.UNKNOWN if should_fail(file) else crop for file, crop in pairs]

    monkeypatch.setattr(backend, "decode_regions", fake)


def test_lack_of_memory_never_causes_a_cpu_fallback(mixed, decoder, device, monkeypatch):
    (expected,) = load(mixed, decoder, device, size=24)
    freed = []
    monkeypatch.setattr(torch.cuda, "empty_cache", lambda: freed.append(True))
    fail_decoding(monkeypatch, decoder, lambda file: not freed)
    (batch,) = load(mixed, decoder, device, size=24)
    assert freed and torch.equal(batch["jpg"]["image"], expected["jpg"]["image"])
    fail_decoding(monkeypatch, decoder, lambda file: True)
    with pytest.raises(MemoryError, match="out of memory"):
        load(mixed, decoder, device, on_error="skip", size=24)


def test_a_failed_allocation_of_the_results_is_retried(mixed, decoder, device, monkeypatch):
    if gpu._gpu_maker() == "AMD":
        pytest.skip("only nvImageCodec allocates its results")
    from nvidia.nvimgcodec import Decoder

    (expected,) = load(mixed, decoder, device, size=24)
    freed, decode = [], Decoder.decode

    def decode_if_freed(*arguments, **options):
        if not freed:
            raise RuntimeError("cudaMallocAsync failed")
        return decode(*arguments, **options)

    monkeypatch.setattr(Decoder, "decode", decode_if_freed)
    monkeypatch.setattr(torch.cuda, "empty_cache", lambda: None)
    with pytest.raises(MemoryError, match="out of memory"):
        load(mixed, decoder, device, on_error="skip", size=24)
    monkeypatch.setattr(torch.cuda, "empty_cache", lambda: freed.append(True))
    (batch,) = load(mixed, decoder, device, size=24)
    assert torch.equal(batch["jpg"]["image"], expected["jpg"]["image"])


def test_a_file_that_the_decoder_always_refuses_goes_to_the_cpu(
    mixed, decoder, device, monkeypatch
):
    unsupported = mixed.decode(jpg=stoker.Raw())[3]["jpg"]
    fail_decoding(monkeypatch, decoder, lambda file: file == unsupported)
    ours, theirs = (load(mixed, name, device, size=24)[0]["jpg"] for name in (decoder, "auto"))
    assert torch.equal(ours["image"][3], theirs["image"][3])


def test_no_copy_to_the_device_blocks(mixed, decoder, device, monkeypatch):
    copy, blocking = torch.Tensor.to, []

    def watched(tensor, target=None, *rest, **options):
        if isinstance(target, torch.device):
            blocking.append(not options.get("non_blocking"))
        return copy(tensor, target, *rest, **options)

    monkeypatch.setattr(torch.Tensor, "to", watched)
    mixed.decode(jpg=stoker.Image(size=8, decoder=decoder, **NORMALIZATION))[:]
    assert len(blocking) > 3 and not any(blocking)
