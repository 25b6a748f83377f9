"""Where images come from: anything that gives them by number."""

from typing import Any, Protocol

from numpy.typing import NDArray
from PIL import Image

# An encoded file, pixels, or a file for each band, with or without the bands' names.
Content = bytes | NDArray[Any] | Image.Image | list[bytes] | dict[str, bytes]


class Source(Protocol):
    """Images by number. `read` is called from several threads."""

    def __len__(self) -> int: ...

    def read(self, index: int) -> Content: ...

    def name(self, index: int) -> str: ...

    def file(self, index: int) -> str | None:
        """Its absolute path, if it is one file of its own."""
        return None
