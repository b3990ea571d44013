"""The last step of a batch: into tensors, and onto the device."""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any

from numpy.typing import DTypeLike, NDArray

from stoker import memory
from stoker.dataset.node import Node, decoders
from stoker.errors import OptionError
from stoker.features.image import Image, levels
from stoker.loader.maker import Made
from stoker.tensors.base import Formatter, format_fields
from stoker.tensors.cuda import SideStream, on_gpu


class Delivery:
    """`floats` are the image fields that travel as uint8, with the feature that was asked for."""

    def __init__(
        self, formatter: Formatter, device: Any, floats: dict[str, Image], gpu_decoded: bool
    ) -> None:
        if formatter.name == "numpy" and device is not None:
            raise OptionError('device needs tensors. Call with_format("torch") or "jax" first.')
        if floats and (formatter.name != "torch" or formatter.dtype is not None):  # type: ignore[attr-defined]
            raise OptionError('normalize_on_device needs with_format("torch"), with no dtype.')
        self._formatter = formatter if device is None else replace(formatter, device=device)  # type: ignore[call-arg]
        self._floats, self._gpu_decoded = floats, gpu_decoded
        self._gpu: int | None = None  # The trainer's, for a user's function to find current.
        self._side: SideStream | None = None
        self._pins = False

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_side": None, "_gpu": None}

    def begin(self) -> None:
        """Called on the trainer's thread, whose current GPU is the one that "cuda" means."""
        if self._formatter.name != "torch":
            return
        import torch

        asked = self._formatter.device  # type: ignore[attr-defined]
        device = None if asked is None else torch.device(asked)
        self._pins = device is not None and device.type == "cuda"
        if not (self._pins or (self._gpu_decoded and torch.cuda.is_available())):
            self._gpu = torch.cuda.current_device() if torch.cuda.is_initialized() else None
        elif self._side is None or self._side.stream.device.index != _index(device):
            self._side = SideStream(device if self._pins else None)

    def scope(self) -> AbstractContextManager[None]:
        """Surrounds all that the loader's threads do."""
        if self._side:
            return self._side.current()
        return nullcontext() if self._gpu is None else on_gpu(self._gpu)

    def empty(self, shape: tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
        if self._side and self._pins:
            return self._side.pinned(shape, dtype)
        return memory.empty(shape, dtype)

    def finish(self, batches: list[Made | Exception]) -> None:
        """Works in place. An error takes the place of its batch, and ends the list."""
        with self.scope():
            for step, made in enumerate(batches):
                try:
                    if isinstance(made, Made):
                        made.values = format_fields(self._formatter, made.values, made.features)
                        for name, image in self._floats.items():
                            made.values[name] = _as_floats(made.values[name], image)
                except Exception as error:
                    batches[step:] = [error]
            if self._side:
                self._side.wait()

    def hand_over(self, made: Made) -> None:
        """Called on the trainer's thread."""
        if self._side:
            self._side.hand_over(made.values)


def _index(device: Any) -> int:
    import torch

    return torch.cuda.current_device() if device is None or device.index is None else device.index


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
    plain = {"dtype": "uint8", "mean": None, "std": None}
    return node.decoding({name: replace(one, **plain) for name, one in floats.items()}), floats  # type: ignore[arg-type]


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
