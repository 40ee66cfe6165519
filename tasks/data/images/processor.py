"""Loads a Hugging Face image processor, for the size of image that a run asks for."""

from typing import Any

from ...extras import pretrained_source, require

_KEY = "data.processor"
_LENGTHS = ("height", "width", "shortest_edge")


def load_processor(name: str, size: tuple[int, int] | None) -> tuple[Any, tuple[int, int]]:
    """Returns the image processor, and the height and width of what it gives.

    Args:
        name: A name on the Hugging Face hub, or a folder.
        size: The height and width to scale all its sizes to. None keeps them.
    """
    auto = require("transformers", _KEY).AutoImageProcessor
    try:
        with pretrained_source(_KEY, name) as source:
            processor = auto.from_pretrained(source, trust_remote_code=False)
    except ValueError as error:
        raise ValueError(
            f"{error} If the model has no image processor, model.processor=null gives it pixels from 0 to 1."
        ) from error
    own = _output_size(processor, name)
    if size in (None, own):
        return processor, own
    assert size is not None
    scales = dict(zip(_LENGTHS, (size[0] / own[0], size[1] / own[1], min(size) / min(own)), strict=True))
    sizes = {
        key: {side: round(length * scales.get(side, 1)) for side, length in dict(lengths).items()}
        for key in ("size", "crop_size")
        if (lengths := processor.to_dict().get(key))
    }
    processor = auto.from_pretrained(source, trust_remote_code=False, **sizes)
    if _output_size(processor, name) != size:
        raise ValueError(
            f"data.image_size: the image processor of {name} cannot give {list(size)}. Set one number, or "
            f"null for its own {list(own)}."
        )
    return processor, size


def mode_of(processor: Any) -> str:
    """Returns Pillow's name for the channels that ``processor`` takes."""
    mean = getattr(processor, "image_mean", None)
    return "L" if isinstance(mean, list | tuple) and len(mean) == 1 else "RGB"


def _output_size(processor: Any, name: str) -> tuple[int, int]:
    pillow = require("PIL.Image", _KEY)
    blanks = (pillow.new(mode_of(processor), size) for size in ((48, 32), (32, 40)))
    shapes = {tuple(processor(blank, return_tensors="pt")["pixel_values"].shape) for blank in blanks}
    if len(shapes) > 1 or len(shape := shapes.pop()) != 4:
        raise ValueError(
            f"{_KEY}: that of {name} does not give images of one size, which a batch needs. Name another in "
            "model.processor, or set that to null."
        )
    return shape[2], shape[3]
