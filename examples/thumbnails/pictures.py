import io
from typing import Any

import numpy
from PIL import Image, ImageOps


def decode(photo: bytes) -> Any:
    with Image.open(io.BytesIO(photo)) as image:
        return numpy.asarray(ImageOps.exif_transpose(image).convert("RGB"))


def shrink(pixels: Any, side: int) -> dict[str, object]:
    """`pixels` is the array that `decode` returned, in shared memory."""
    image, jpeg = Image.fromarray(pixels), io.BytesIO()
    image.thumbnail((side, side))
    image.save(jpeg, "JPEG", quality=85)
    mean = pixels.mean(axis=(0, 1)).round().astype(numpy.uint8)
    return {"jpeg": jpeg.getvalue(), "colour": f"#{mean.tobytes().hex()}"}
