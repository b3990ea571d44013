"""The last step of a batch: into tensors, and onto the device."""

from __future__ import annotations

import sys
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any

from numpy.typing import DTypeLike, NDArray

from stoker import memory
from stoker.dataset.node import Node, decoders
from stoker.errors import OptionError, require
from stoker.features.image import Image, levels
from stoker.loader.builder import RawBatch
from stoker.loader.ranks import distributed_jax
from stoker.tensors.base import Formatter, format_fields
from stoker.tensors.cuda import SideStream, on_gpu
from stoker.tensors.jax import JaxFormatter


class DeviceTransfer:
    """`floats` are the image fields that travel as uint8, with the feature that was asked for."""

    def __init__(
        self, formatter: Formatter, device: Any, floats: dict[str, Image], gpu_decoded: bool
    ) -> None:
        if formatter.name == "numpy" and device is not None:
            raise OptionError('device needs tensors. Call with_format("torch") or "jax" first.')
        if floats and (formatter.name != "torch" or formatter.dtype is not None):  # type: ignore[attr-defined]
            raise OptionError('normalize_on_device needs with_format("torch"), with no dtype.')
        self._asked = formatter if device is None else replace(formatter, device=device)  # type: ignore[call-arg]
        self._formatter = self._asked
        self._floats, self._gpu_decoded = floats, gpu_decoded
        self._gpu: int | None = None  # The trainer's, for a user's function to find current.
        self._side: SideStream | None = None
        self._pins = False

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_side": None, "_gpu": None}

    def join(self, world_size: int, uneven: str | None) -> None:
        """Tells the format how many ranks share a step, and why their batches may differ."""
        self._formatter = self._asked.across(world_size, uneven)

    def begin(self) -> None:
        """Called on the trainer's thread, whose current GPU is the one that "cuda" means."""
        in_torch = self._formatter.name == "torch"
        if self._gpu_decoded:
            torch = require("torch", "nvjpeg")
        elif in_torch:
            torch = require("torch", "torch")
        # In any format, a user's function may use torch on the trainer's GPU.
        elif not hasattr(torch := sys.modules.get("torch"), "cuda"):
            return
        asked = self._formatter.device if in_torch else None  # type: ignore[attr-defined]
        device = None if asked is None else torch.device(asked)
        self._pins = device is not None and device.type == "cuda"
        if not (self._pins or (self._gpu_decoded and torch.cuda.is_available())):
            self._gpu = torch.cuda.current_device() if torch.cuda.is_initialized() else None
            return
        index = None if in_torch else _jax_gpu(self._formatter)
        if device is not None and self._pins:
            index = device.index
        if index is None and torch.cuda.is_available():  # Otherwise `SideStream` refuses.
            index = torch.cuda.current_device()
        if self._side is None or self._side.stream.device.index != index:
            self._side = SideStream(torch.device("cuda", index))

    def scope(self) -> AbstractContextManager[None]:
        """Surrounds all that the loader's threads do."""
        if self._side:
            return self._side.current()
        return nullcontext() if self._gpu is None else on_gpu(self._gpu)

    def empty(self, shape: tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
        if self._side and self._pins:
            return self._side.pinned(shape, dtype)
        return memory.empty(shape, dtype)

    def finish(self, batches: list[RawBatch | Exception]) -> None:
        """Works in place. An error takes the place of its batch, and ends the list."""
        with self.scope():
            for step, made in enumerate(batches):
                try:
                    if isinstance(made, RawBatch):
                        made.values = format_fields(self._formatter, made.values, made.features)
                        for name, image in self._floats.items():
                            made.values[name] = _as_floats(made.values[name], image)
                except Exception as error:
                    batches[step:] = [error]
            if self._side:
                self._side.wait()

    def hand_over(self, made: RawBatch) -> None:
        """Called on the trainer's thread."""
        if self._side:
            self._side.hand_over(made.values)


def _jax_gpu(formatter: Formatter) -> int | None:
    """The GPU of a JAX trainer, which torch's current device does not follow."""
    if isinstance(formatter, JaxFormatter):
        import jax

        target = formatter._device()
    elif jax := distributed_jax():
        target = None
    else:
        return None
    devices = getattr(target, "addressable_devices", [target]) if target else jax.local_devices()
    return min((one.local_hardware_id for one in devices if one.platform == "gpu"), default=None)


def gpu_decoded(node: Node, executor: str) -> bool:
    found = any(isinstance(one, Image) and one.decoder == "nvjpeg" for one in decoders(node))
    if found and executor != "threads":
        raise OptionError(
            f"decoder='nvjpeg' needs this rank's GPU, which the workers of executor={executor!r} "
            "do not have. Use executor='threads', or decoder='auto'."
        )
    return found


def defer_floats(node: Node) -> tuple[Node, dict[str, Image]]:
    """The node with its float images as uint8, and what those fields were."""
    floats = {
        name: feature
        for name, feature in node.features.items()
        if isinstance(feature, Image) and str(feature.dtype).startswith("float")
    }
    if node.maps or not floats or not _images_agree(node):
        raise OptionError(
            "normalize_on_device needs a field decoded by a float stoker.Image, the same in all "
            "sources of a blend, and no map."
        )
    return node.with_overrides(
        {name: levels.Levels.of(one) for name, one in floats.items()}
    ), floats


def _images_agree(node: Node) -> bool:
    return all(
        _images_agree(child)
        and (len(node.children) == 1 or child.features.get(name, feature) == feature)
        for child in node.children
        for name, feature in node.features.items()
        if isinstance(feature, Image)
    )


def _as_floats(value: Any, image: Image) -> Any:
    if isinstance(value, list):
        return [_as_floats(item, image) for item in value]
    if isinstance(value, dict):
        return {**value, "image": _as_floats(value["image"], image)}
    return None if value is None else levels.convert(value, image)
