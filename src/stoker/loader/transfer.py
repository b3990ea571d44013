"""The last stage of a batch: converting its arrays to tensors, and copying them to the device."""

from __future__ import annotations

import sys
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any

from numpy.typing import DTypeLike, NDArray

from stoker import memory
from stoker.dataset.node import Node, features_used
from stoker.errors import OptionError, require
from stoker.features.image import Image, Views, device_normalize
from stoker.features.wrapper import unwrapped
from stoker.loader.builder import RawBatch
from stoker.loader.ranks import distributed_jax
from stoker.tensors.base import Formatter
from stoker.tensors.cuda import SideStream, use_gpu
from stoker.tensors.jax import JaxFormatter


class DeviceTransfer:
    """Converts a loader's batches to its tensor format, on its device.

    `float_images` maps each field that is copied as uint8, and normalized on the device, to the
    feature that the user asked for.
    """

    def __init__(
        self,
        formatter: Formatter,
        device: Any,
        float_images: dict[str, Image | Views],
        decodes_on_gpu: bool,
    ) -> None:
        if formatter.name == "numpy" and device is not None:
            raise OptionError('device needs tensors. Call with_format("torch") or "jax" first.')
        if float_images and (formatter.library != "torch" or formatter.dtype is not None):  # type: ignore[attr-defined]
            raise OptionError('normalize_on_device needs with_format("torch"), with no dtype.')
        self._base_formatter = formatter if device is None else replace(formatter, device=device)  # type: ignore[call-arg]
        self._formatter = self._base_formatter
        self._float_images, self._decodes_on_gpu = float_images, decodes_on_gpu
        self._gpu: int | None = None  # The trainer's GPU, which `map` functions see as current.
        self._side_stream: SideStream | None = None
        self._pin_memory = False

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_side_stream": None, "_gpu": None}

    def set_world_size(self, world_size: int, uneven_reason: str | None) -> None:
        """Tells the format the number of ranks, and why their batches may differ in size."""
        self._formatter = self._base_formatter.for_world_size(world_size, uneven_reason)

    def select_device(self) -> None:
        """Picks the GPU. This runs on the trainer's thread, since "cuda" means its current GPU."""
        is_torch = self._formatter.library == "torch"
        if self._decodes_on_gpu or is_torch:
            torch = require("torch", "torch")
        # In any format, a user's function may use torch on the trainer's GPU.
        elif not hasattr(torch := sys.modules.get("torch"), "cuda"):
            return
        requested = self._formatter.device if is_torch else None  # type: ignore[attr-defined]
        device = None if requested is None else torch.device(requested)
        self._pin_memory = device is not None and device.type == "cuda"
        if not (self._pin_memory or (self._decodes_on_gpu and torch.cuda.is_available())):
            self._gpu = torch.cuda.current_device() if torch.cuda.is_initialized() else None
            return
        index = None if is_torch else _jax_gpu(self._formatter)
        if device is not None and self._pin_memory:
            index = device.index
        if index is None and torch.cuda.is_available():  # With no GPU, `SideStream` raises.
            index = torch.cuda.current_device()
        if self._side_stream is None or self._side_stream.stream.device.index != index:
            self._side_stream = SideStream(torch.device("cuda", index))

    def thread_context(self) -> AbstractContextManager[None]:
        """Returns a context that makes the loader's GPU and stream current on a worker thread."""
        if self._side_stream:
            return self._side_stream.current()
        return nullcontext() if self._gpu is None else use_gpu(self._gpu)

    def empty(self, shape: tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
        if self._side_stream and self._pin_memory:
            return self._side_stream.pinned(shape, dtype)
        return memory.empty(shape, dtype)

    def convert(self, batches: list[RawBatch | Exception]) -> None:
        """Converts the batches in place. If one fails, its error replaces it and all later ones."""
        with self.thread_context():
            for step, batch in enumerate(batches):
                try:
                    if isinstance(batch, RawBatch):
                        batch.values = self._formatter.batch(
                            batch.values, batch.features, batch.valid
                        )
                        for name, image in self._float_images.items():
                            batch.values[name] = device_normalize.convert(batch.values[name], image)
                except Exception as error:
                    batches[step:] = [error]
            if self._side_stream:
                self._side_stream.wait()

    def record_stream(self, batch: RawBatch) -> None:
        """Marks the batch as used by the trainer's stream. This runs on the trainer's thread."""
        if self._side_stream:
            self._side_stream.record_stream(batch.values)


def _jax_gpu(formatter: Formatter) -> int | None:
    """Returns the GPU of a JAX trainer, which can differ from torch's current device."""
    if isinstance(formatter, JaxFormatter):
        import jax

        target = formatter.resolve_device()
    elif jax := distributed_jax():
        target = None
    else:
        return None
    devices = getattr(target, "addressable_devices", [target]) if target else jax.local_devices()
    return min((item.local_hardware_id for item in devices if item.platform == "gpu"), default=None)


def check_gpu_decoding(node: Node, executor: str) -> bool:
    """Returns whether any field is decoded on the GPU, and raises if the executor cannot do so."""
    decoders = [f.decoder for f in features_used(node) if isinstance(f, Image) and f.decodes_on_gpu]
    if decoders and executor != "threads":
        raise OptionError(
            f"decoder={decoders[0]!r} needs this rank's GPU, which the workers of "
            f"executor={executor!r} do not have. Use executor='threads', or decoder='auto'."
        )
    return bool(decoders)


def defer_normalization(node: Node) -> tuple[Node, dict[str, Image | Views]]:
    """Returns the node with its float images changed to uint8, and their original features."""
    float_images = {
        name: image
        for name, feature in node.features.items()
        if isinstance(image := unwrapped(feature), Image | Views)
        and device_normalize.is_float(image)
    }
    if node.opaque or not float_images or not _image_features_match(node):
        raise OptionError(
            "normalize_on_device needs a field decoded by a float stoker.Image, the same in all "
            "sources of a blend, and no map."
        )
    as_uint8 = {name: device_normalize.as_uint8(image) for name, image in float_images.items()}
    return node.with_overrides(as_uint8), float_images


def _image_features_match(node: Node) -> bool:
    """Returns whether all sources of each blend decode each image field in the same way."""
    return all(
        _image_features_match(child)
        and (len(node.children) == 1 or child.features.get(name, feature) == feature)
        for child in node.children
        for name, feature in node.features.items()
        if isinstance(unwrapped(feature), Image | Views)
    )
