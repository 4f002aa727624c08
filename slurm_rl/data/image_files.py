"""Decodes an image's file from its data URL. Whatever is wrong with one is a ValueError."""

import base64
import io
from typing import Any

MAX_PIXELS = 64 * 10**6
FORMATS = "PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF"  # Pillow would read others by running a program


def size_of(url: str, *, verify: bool = False) -> tuple[int, int]:
    """An image's width and height, as it is to be shown. To `verify` it, all of it is decoded."""
    with _Decoding(url) as image:
        (width, height), turned = image.size, _orientation(image) in (5, 6, 7, 8)
        if verify:
            image.draft(None, (1, 1))  # a JPEG is then read through at an eighth of its size
            image.load()
        return (height, width) if turned else (width, height)


def decoded(url: str) -> Any:
    """An image in RGB, upright, and on white where it is transparent."""
    from PIL import Image, ImageOps

    with _Decoding(url) as image:
        upright = ImageOps.exif_transpose(image) if _orientation(image) else image
        if upright.mode.startswith("I;16"):  # converting would make all but its darkest 256 values white
            upright = upright.point(lambda value: value / 257)
        if not upright.has_transparency_data:
            return upright.convert("RGB")
        return Image.alpha_composite(Image.new("RGBA", upright.size, "white"), upright.convert("RGBA")).convert("RGB")


class _Decoding:
    """Opens an image, and turns whatever Pillow raises about it into a ValueError."""

    def __init__(self, url: str) -> None:
        self._content = base64.b64decode(url.rpartition(",")[2])

    def __enter__(self) -> Any:
        from PIL import Image

        try:
            image = Image.open(io.BytesIO(self._content), formats=FORMATS)
        except Image.DecompressionBombError:
            image = None
        except Exception:  # each format has errors of its own
            raise ValueError(f"an image is broken, or is none of {', '.join(FORMATS)}; save it again") from None
        if not image or image.width * image.height > MAX_PIXELS:
            raise ValueError(f"an image has more than {MAX_PIXELS // 10**6} million pixels; scale it down")
        return image

    def __exit__(self, _kind: Any, error: BaseException | None, _trace: Any) -> None:
        if isinstance(error, Exception):
            raise ValueError(f"an image is broken ({error}); save it again") from None


def _orientation(image: Any) -> int | None:
    """How the camera was held. Pillow allows for that by itself in a TIFF, and would decode a PNG to look for it."""
    if image.format == "TIFF" or (image.format == "PNG" and "exif" not in image.info):
        return None
    return image.getexif().get(0x0112)
