"""Opens a folder that `energon prepare` has written."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from stoker.errors import DataError, OptionError, check_choice, unknown_message
from stoker.features.image import from_spec
from stoker.features.video.energon import VideoData
from stoker.formats.base import Reading
from stoker.formats.energon import documents
from stoker.formats.energon.decoders import EnergonDecoders
from stoker.formats.energon.documents import expect
from stoker.formats.energon.layout import META, Folder, read_split
from stoker.formats.energon.samples import Crude, FieldMap, Parts, SampleBuilder, Script, Scripted
from stoker.formats.energon.shards import ScannedShards, Shards, excluded_rows, open_shards
from stoker.formats.energon.source import EnergonSource
from stoker.formats.energon.types import SampleType, sample_type
from stoker.formats.tar import KEY
from stoker.runtime import INLINE
from stoker.storage.files import Files

_CONFIG_KEYS = ("__module__", "__class__", "sample_type", "subflavor", "subflavors", "decoder")
_BUILDER_KEYS = ("field_map", "sample_loader", "part_filter")
_DECODER_CLASS = "SampleDecoder"
_DECODER_KEYS = (
    *("__module__", "__class__"),
    *("image_decode", "av_decode", "video_decode_audio", "guess_content"),
)
# For a custom sample type, `sample_loader` is run on this many samples to find the fields.
_INFERENCE_SAMPLES = 8


@dataclass(frozen=True)
class DecoderOptions:
    """The options of Energon's decoder factory, which `dataset.yaml` may set as well."""

    auto_decode: bool = True
    image_decode: str = "torchrgb"
    ignore_decoder_errors: bool = False
    audio_clip_duration: float = 1
    audio_num_clips: int = -1
    video_decode: str = "torch"
    video_decode_audio: bool = False
    video_num_frames: int = 64
    video_out_frame_size: Any = (224, 224)

    def decoders(
        self, config: Mapping[str, Any], explicit: Collection[str], allow_pickle: bool
    ) -> EnergonDecoders:
        """Returns the decoders. `config` supplies the options that are not in `explicit`."""
        unset = [name for name in vars(self) if name not in explicit]
        options = replace(self, **{name: config[name] for name in unset if name in config})
        check_choice("video_decode", options.video_decode, ["torch", "AVData"])
        media = VideoData(
            options.audio_clip_duration,
            options.audio_num_clips,
            options.video_decode_audio,
            options.video_num_frames,
            options.video_out_frame_size,
            lazy=options.video_decode == "AVData",
        )
        image = from_spec(options.image_decode)
        return EnergonDecoders(
            image, allow_pickle, media, options.auto_decode, options.ignore_decoder_errors
        )


@dataclass(frozen=True)
class Options:
    """The options passed to `stoker.open`, which apply to every dataset in a blend."""

    decoding: DecoderOptions
    field_map: Mapping[str, str] | None
    allow_code: bool
    allow_pickle: bool
    use_tar_idx: bool
    # The names of the options that were passed. They override `dataset.yaml`.
    explicit: Collection[str]


@dataclass(frozen=True)
class Reference:
    """The part of one dataset to open, as chosen by a metadataset or by the caller."""

    split: str | None
    dataset_config: str | None = None
    split_config: str | None = None
    subflavors: Mapping[str, Any] = field(default_factory=dict)
    subflavor: str | None = None
    # The subset is a range of samples, and then a fractional range within those.
    samples: tuple[int, int | None] = (0, None)
    fractions: tuple[float, float] = (0.0, 1.0)

    def subset(self, count: int, label: str) -> range:
        """Returns the selected sample numbers, in a split of `count` samples."""
        start, stop = self.samples[0], count if self.samples[1] is None else self.samples[1]
        if not 0 <= start <= stop <= count:
            raise DataError(f"{label}: the subset {start} to {stop} is outside its {count:,} rows.")
        return range(*(start + int((stop - start) * fraction) for fraction in self.fractions))


def open_prepared(files: Files, reference: Reference, options: Options) -> EnergonSource:
    folder = Folder(files)
    split = read_split(folder, reference.split, reference.split_config)
    config, label = folder.document(reference.dataset_config or "dataset.yaml")
    documents.check_keys(config, [*_CONFIG_KEYS, *_BUILDER_KEYS, *vars(options.decoding)], label)
    config_options = config | _decoder_settings(config, options, label)
    decoders = options.decoding.decoders(config_options, options.explicit, options.allow_pickle)
    known_type = sample_type(config)
    load_script = partial(_load_script, folder, label, options.allow_code)
    builder: SampleBuilder
    if options.field_map is not None or config.get("field_map") is not None:
        known_type = known_type if options.field_map is None else None
        builder = FieldMap(_field_map(options.field_map, config, known_type, label), decoders)
        shards = open_shards(folder, split, options.use_tar_idx)
    elif config.get("sample_loader") is not None:
        loader = load_script(config["sample_loader"], "sample_loader")
        part_filter = _part_filter(config, load_script)
        shards = open_shards(folder, split, options.use_tar_idx)
        names = (
            known_type.fields
            if known_type
            else _infer_fields(Scripted(loader, part_filter, {}), shards, decoders)
        )
        builder = Scripted(loader, part_filter, names)
    elif known_type is None:
        part_filter = _part_filter(config, load_script)
        shards = open_shards(folder, split, use_indexes=False)  # Only a scan finds every field.
        assert isinstance(shards, ScannedShards)
        builder = Crude(
            [part for part in shards.parts if part_filter(part) or part_filter(part.upper())],
            decoders,
        )
    else:
        raise DataError(f"{label} has neither a field_map nor a sample_loader. Pass field_map=.")
    optional = known_type.optional if known_type else {}
    constants = {name: value for name, value in optional.items() if name not in builder.features}
    dataset_subflavors = expect(config.get("subflavors") or {}, dict, label, "subflavors")
    constants["__subflavors__"] = {**dataset_subflavors, **reference.subflavors}
    if subflavor := reference.subflavor or config.get("subflavor"):
        constants["__subflavor__"] = expect(subflavor, str, label, "subflavor")
    subset = reference.subset(sum(split.counts), files.root)
    excluded, settings = excluded_rows(shards, split), {"split": split.name, "dataset": config}
    return EnergonSource(shards, builder, decoders, constants, subset, excluded, settings)


def _decoder_settings(config: dict[str, Any], options: Options, label: str) -> dict[str, Any]:
    """Converts the `decoder` entry of Energon 7 to fields of `DecoderOptions`."""
    if "decoder" not in config or not options.decoding.auto_decode:
        return {}
    if config["decoder"] is None:
        return {"auto_decode": False}
    entry = expect(config["decoder"], dict, label, "decoder")
    remedy = "Pass auto_decode=False, and name the features with decode()."
    module, name = (
        entry.get("__module__", "megatron.energon"),
        entry.get("__class__", _DECODER_CLASS),
    )
    if "__function__" in entry or name != _DECODER_CLASS or not str(module).startswith("megatron."):
        raise OptionError(f"{label} names a decoder of its own, which is never imported. {remedy}")
    documents.check_keys(entry, _DECODER_KEYS, label)
    if entry.get("guess_content"):
        raise OptionError(f"{label}: guess_content is not supported. {remedy}")
    settings = {key: entry[key] for key in ("image_decode", "video_decode_audio") if key in entry}
    match entry.get("av_decode"):
        case "AVDecoder":
            settings["video_decode"] = "AVData"
        case "torch":
            settings |= {"video_num_frames": -1, "video_out_frame_size": None}
        case other if other is not None and "video_decode" not in options.explicit:
            raise OptionError(
                f"{label}: av_decode {other!r} is not supported. Pass video_decode='torch' or "
                "'AVData'."
            )
    return settings


def _field_map(
    given: Mapping[str, str] | None,
    config: dict[str, Any],
    known_type: SampleType | None,
    label: str,
) -> dict[str, str]:
    """Validates and returns the caller's field map, or else the one in `dataset.yaml`."""
    label = label if given is None else "field_map"
    mapping = expect(config["field_map"] if given is None else given, dict, label, "field_map")
    for name, expression in mapping.items():
        expect(expression, str, label, f"the field {name!r}")
        if expect(name, str, label, "a field's name") in (KEY, "__subflavors__"):
            raise DataError(f"{label}: the field {name!r} is built in, and cannot be mapped.")
        if known_type and name not in known_type.fields:
            raise DataError(
                f"{label}: {unknown_message('field of this sample type', name, known_type.fields)}"
            )
    for name in known_type.required if known_type else ():
        if name not in mapping:
            raise DataError(f"{label}: the field_map lacks {name!r}, which its sample type needs.")
    return mapping


def _load_script(folder: Folder, label: str, allowed: bool, text: Any, default_name: str) -> Script:
    """Loads the function that a "file.py:function" entry names, if running code is allowed."""
    file, _, name = expect(text, str, label, default_name).partition(":")
    if not allowed:
        raise OptionError(
            f"{label} makes its samples with the Python file {file}. Pass allow_code=True if you "
            "trust it, or say which parts to read with field_map={'image': 'jpg', ...}."
        )
    number = folder.require_file(f"{META}/{file}")
    files = folder.files
    script = Script(files.read_bytes(number), files.label(number), name or default_name)
    if not callable(script.load()):
        raise DataError(f"{script.path} has no function {script.name!r}, which {label} names.")
    return script


def _part_filter(
    config: dict[str, Any], load_script: Callable[[Any, str], Script]
) -> Callable[[str], bool]:
    """Returns the part filter from a list or a script. Without one, every part is kept."""
    entry = config.get("part_filter")
    if isinstance(entry, list):
        return frozenset(str(part).lower() for part in entry).__contains__
    return bool if entry is None else load_script(entry, "part_filter")


def _infer_fields(builder: Scripted, shards: Shards, decoders: EnergonDecoders) -> dict[str, None]:
    """Runs a `sample_loader` on the first samples, and returns the fields that it produces."""
    reasons: list[str] = []
    reading = Reading(lambda index, reason, field=None: reasons.append(reason), INLINE)
    rows = np.arange(min(shards.starts[-1], _INFERENCE_SAMPLES))
    stored = shards.read(rows, partial(builder.needs, [KEY]), reading)
    samples = builder.samples(Parts(stored, decoders, reading))
    if reasons and not any(samples):
        raise DataError(f"{shards.describe(0)}: {reasons[0]}.")
    return dict.fromkeys(name for sample in samples for name in sample if name != KEY)
