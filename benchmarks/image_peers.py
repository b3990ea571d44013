"""The other loaders on the JPEG workloads, each written as its users would write it for speed.

With `train=True` the work is a random resized crop to 224 (antialiased bilinear) and a flip, as
uint8. Otherwise it is a resize to 256, a centre crop to 224 and normalisation to float32.
"""

import math
import random
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from benchmarks.harness import CORES, without_autotune

BATCH, SIZE, RESIZE = 50, 224, 256
MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def jpegs(work):
    return sorted(str(path) for path in (work / "folder").glob("*/*.jpg"))


def crop_box(width, height):
    """Returns the left, top, width and height of a crop, drawn as RandomResizedCrop draws it."""
    for _ in range(10):
        area = width * height * random.uniform(0.08, 1)
        ratio = math.exp(random.uniform(math.log(3 / 4), math.log(4 / 3)))
        w, h = round(math.sqrt(area * ratio)), round(math.sqrt(area / ratio))
        if 0 < w <= width and 0 < h <= height:
            return random.randint(0, width - w), random.randint(0, height - h), w, h
    side = min(width, height)
    return (width - side) // 2, (height - side) // 2, side, side


def torch_loader(dataset, **options):
    import torch

    loader = torch.utils.data.DataLoader(
        dataset, num_workers=CORES, persistent_workers=True, **options
    )
    return lambda: (len(batch[0]) for batch in loader)


def transform(train=True):
    import torch
    from torchvision.transforms import v2

    if train:
        return v2.Compose([v2.RandomResizedCrop(SIZE), v2.RandomHorizontalFlip(), v2.ToImage()])
    geometry = [v2.Resize(RESIZE), v2.CenterCrop(SIZE), v2.ToImage()]
    return v2.Compose([*geometry, v2.ToDtype(torch.float32, True), v2.Normalize(MEAN, STD, True)])


def pillow(work, train=True):
    """PyTorch's ImageNet example: ImageFolder, Pillow, DataLoader."""
    from torchvision.datasets import ImageFolder

    dataset = ImageFolder(work / "folder", transform(train))
    return torch_loader(dataset, batch_size=BATCH, shuffle=train)


def torchvision(work, train=True):
    from torchvision.datasets import ImageFolder
    from torchvision.io import decode_image

    dataset = ImageFolder(
        work / "folder", transform(train), loader=lambda p: decode_image(p, "RGB")
    )
    return torch_loader(dataset, batch_size=BATCH, shuffle=train)


def webdataset(work, shards=None):
    import webdataset as wds

    shards = shards or sorted(map(str, (work / "tar").glob("*.tar")))
    dataset = wds.WebDataset(shards, shardshuffle=len(shards)).shuffle(200).decode("pil")
    dataset = dataset.to_tuple("jpg", "cls").map_tuple(transform(), None).batched(BATCH)
    return torch_loader(dataset, batch_size=None)


def huggingface(work):
    import datasets

    augment = transform()
    table = datasets.Dataset.from_dict({"image": jpegs(work)})
    table = table.cast_column("image", datasets.Image("RGB"))
    table = table.with_transform(lambda b: {0: [augment(image) for image in b["image"]]})
    return torch_loader(table, batch_size=BATCH, shuffle=True)


def energon(work):
    import megatron.energon as en

    augment = transform()

    class Encoder(en.DefaultTaskEncoder):
        decoder = en.SampleDecoder(image_decode="pilrgb")

        @en.stateless
        def encode_sample(self, sample):
            sample.image = augment(sample.image)
            return sample

    dataset = en.get_train_dataset(
        work / "energon",
        worker_config=en.WorkerConfig(rank=0, world_size=1, num_workers=CORES),
        batch_size=BATCH,
        shuffle_buffer_size=200,
        max_samples_per_sequence=50,
        task_encoder=Encoder(),
    )
    batches, steps = iter(en.get_loader(dataset)), len(jpegs(work)) // BATCH
    return lambda: (len(next(batches).image) for _ in range(steps))


def spdl(work):
    """SPDL's thread pipeline and FFmpeg decoder; the crop is an FFmpeg filter."""
    import spdl.io
    from spdl.pipeline import PipelineBuilder

    files = jpegs(work)

    def sample(path):
        packets = spdl.io.demux_image(path)
        x, y, w, h = crop_box(packets.width, packets.height)
        flip = "hflip," if random.random() < 0.5 else ""
        steps = f"crop={w}:{h}:{x}:{y},scale={SIZE}:{SIZE}:flags=bilinear,{flip}format=rgb24"
        return spdl.io.decode_packets(packets, filter_desc=steps)

    def epoch():
        random.shuffle(files)
        builder = PipelineBuilder().add_source(files).pipe(sample, concurrency=CORES)
        builder = builder.aggregate(BATCH).pipe(spdl.io.convert_frames).add_sink(2)
        pipeline = builder.build(num_threads=CORES + 1)
        with pipeline.auto_stop():
            yield from (len(spdl.io.to_numpy(batch)) for batch in pipeline)

    return epoch


def dali(work, train=True):
    """DALI on the CPU, with its fused crop decoder (rocAL's CPU path does the same)."""
    from nvidia.dali import fn, pipeline_def, types

    linear = {"interp_type": types.INTERP_LINEAR, "antialias": True}

    @pipeline_def(batch_size=BATCH, num_threads=CORES, device_id=None)
    def pipeline():
        data, label = fn.readers.file(
            file_root=str(work / "folder"), random_shuffle=train, initial_fill=4 * BATCH
        )
        if not train:
            image = fn.resize(fn.decoders.image(data), resize_shorter=RESIZE, **linear)
            mean, std = ([255 * value for value in values] for values in (MEAN, STD))
            return fn.crop_mirror_normalize(image, crop=(SIZE, SIZE), mean=mean, std=std), label
        image = fn.decoders.image_random_crop(
            data, output_type=types.RGB, random_area=[0.08, 1], random_aspect_ratio=[3 / 4, 4 / 3]
        )
        image = fn.resize(image, size=[SIZE, SIZE], **linear)
        return fn.flip(image, horizontal=fn.random.coin_flip()), label

    pipe, steps = pipeline(), len(jpegs(work)) // BATCH
    pipe.build()
    return lambda: (len(pipe.run()[0]) for _ in range(steps))


def opencv(work):
    """Hand-written threads over simplejpeg and OpenCV. It skips antialiasing, so does less work."""
    import cv2
    import simplejpeg

    cv2.setNumThreads(0)
    files, pool = jpegs(work), ThreadPoolExecutor(CORES)

    def batch(paths):
        out = np.empty((len(paths), SIZE, SIZE, 3), np.uint8)
        for row, path in zip(out, paths, strict=True):
            image = simplejpeg.decode_jpeg(Path(path).read_bytes())
            x, y, w, h = crop_box(image.shape[1], image.shape[0])
            cv2.resize(image[y : y + h, x : x + w], (SIZE, SIZE), row)
            if random.random() < 0.5:
                cv2.flip(row, 1, row)
        return len(out)

    def epoch():
        random.shuffle(files)
        return pool.map(batch, [files[i : i + BATCH] for i in range(0, len(files), BATCH)])

    return epoch


def tfdata(work):
    """tf.data with its fused decode_and_crop_jpeg, as in the MLPerf ResNet reference."""
    import tensorflow as tf

    def sample(path):
        data = tf.io.read_file(path)
        begin, size, _ = tf.image.sample_distorted_bounding_box(
            tf.io.extract_jpeg_shape(data),
            tf.zeros([1, 0, 4]),
            min_object_covered=0,
            area_range=(0.08, 1),
            max_attempts=10,
            use_image_if_no_bounding_boxes=True,
        )
        image = tf.io.decode_and_crop_jpeg(data, tf.concat([begin[:2], size[:2]], 0), channels=3)
        image = tf.image.resize(image, (SIZE, SIZE), antialias=True)
        return tf.cast(tf.image.random_flip_left_right(image), tf.uint8)

    data = tf.data.Dataset.from_tensor_slices(jpegs(work)).shuffle(10_000)
    data = without_autotune(data.map(sample, num_parallel_calls=CORES).batch(BATCH).prefetch(2))
    return lambda: (len(batch) for batch in data)
