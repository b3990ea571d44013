"""Energon's built-in sample types, with their required and optional fields."""

from typing import Any, NamedTuple


class SampleType(NamedTuple):
    required: tuple[str, ...]
    optional: dict[str, Any]  # The default value of each optional field.

    @property
    def fields(self) -> dict[str, Any]:
        return dict.fromkeys(self.required) | self.optional


def _type(required: str, optional: str = "", **defaults: Any) -> SampleType:
    return SampleType(tuple(required.split()), dict.fromkeys(optional.split()) | defaults)


_ANSWERS = "answers answer_weights"
SAMPLE_TYPES = {
    "Text": _type("text"),
    "Image": _type("image"),
    "Captioning": _type("image caption"),
    "ImageClassification": _type("image", "label label_name"),
    "VQA": _type("image context", _ANSWERS),
    "VidQA": _type("video context", _ANSWERS),
    "VQAOCR": _type("image context text", f"{_ANSWERS} words_boxes words_text"),
    "MultiChoiceVQA": _type("image context", "choices", correct_choice_idx=0),
    "OCR": _type(
        "image text",
        "block_boxes block_classes block_text lines_boxes lines_text words_boxes words_text "
        "chars_boxes chars_text",
    ),
    "Interleaved": _type("sequence"),
    "SimilarityInterleaved": _type(
        "images texts", "audio video similarity_matrix matched_text_indices"
    ),
}


def sample_type(config: dict[str, Any]) -> SampleType | None:
    """Returns the built-in type that a `dataset.yaml` names, or None for a user's own class."""
    entry = config.get("sample_type")
    entry = entry if isinstance(entry, dict) else config
    if not str(entry.get("__module__")).startswith("megatron.energon"):
        return None
    name = str(entry.get("__class__"))
    return SAMPLE_TYPES.get(name.removesuffix("Sample").removesuffix("Webdataset"))
