"""Where images come from: anything that gives them by number."""

from typing import Any, Protocol

from numpy.typing import NDArray
from PIL import Image

Content = bytes | NDArray[Any] | Image.Image | list[bytes]  # an encoded file, pixels, or a file for each band


class Source(Protocol):
    """Images by number. `read` is called from several threads."""

    def __len__(self) -> int: ...

    def read(self, index: int) -> Content: ...

    def name(self, index: int) -> str: ...

    def file(self, index: int) -> str | None:
        """Its absolute path, if it is one file of its own."""
        return None
