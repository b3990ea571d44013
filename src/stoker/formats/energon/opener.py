"""The opener for Energon, whose parameters are the options that `stoker.open` accepts."""

from __future__ import annotations

from collections.abc import Collection, Mapping

from stoker.errors import OptionError
from stoker.formats.base import Locate, Mixture, Source
from stoker.formats.energon.layout import META
from stoker.formats.energon.metadataset import open_metadataset
from stoker.formats.energon.prepared import DecoderOptions, Options, Reference, open_prepared
from stoker.storage.files import Files


def open_energon(
    files: Files,
    *,
    locate: Locate,
    explicit: Collection[str] = (),
    split: str | None = None,
    auto_decode: bool = True,
    image_decode: str = "torchrgb",
    ignore_decoder_errors: bool = False,
    audio_clip_duration: float = 1,
    audio_num_clips: int = -1,
    video_decode: str = "torch",
    video_decode_audio: bool = False,
    video_num_frames: int = 64,
    video_out_frame_size: tuple[int, int] | None = (224, 224),
    dataset_config: str | None = None,
    split_config: str | None = None,
    field_map: Mapping[str, str] | None = None,
    allow_code: bool = False,
    allow_pickle: bool = False,
    use_tar_idx: bool = True,
) -> Source | Mixture:
    decoding = DecoderOptions(
        auto_decode,
        image_decode,
        ignore_decoder_errors,
        audio_clip_duration,
        audio_num_clips,
        video_decode,
        video_decode_audio,
        video_num_frames,
        video_out_frame_size,
    )
    options = Options(decoding, field_map, allow_code, allow_pickle, use_tar_idx, explicit)
    reference = Reference(split, dataset_config, split_config)
    if files.is_folder and len(files.under(META)):
        return open_prepared(files, reference, options)
    if len(files) != 1:
        raise OptionError(
            f"Open one metadataset YAML, or a folder with {META}; {files.root} is neither."
        )
    return open_metadataset(files, reference, options, locate)
