import io

import numpy
from PIL import Image, ImageOps


def decode(photo: bytes) -> dict[str, object]:
    with Image.open(io.BytesIO(photo)) as image:
        pixels = numpy.asarray(ImageOps.exif_transpose(image).convert("RGB"))
    # An array is returned as its bytes alone.
    return {"pixels": pixels, "shape": pixels.shape}


def shrink(pixels: memoryview, shape: list[int], side: int) -> dict[str, object]:
    # This array is the shared memory itself.
    array = numpy.frombuffer(pixels, numpy.uint8).reshape(shape)
    image, jpeg = Image.fromarray(array), io.BytesIO()
    image.thumbnail((side, side))
    image.save(jpeg, "JPEG", quality=85)
    mean = array.mean(axis=(0, 1)).round().astype(numpy.uint8)
    return {"jpeg": jpeg.getvalue(), "colour": f"#{mean.tobytes().hex()}"}
