"""Random numbers without state: each is a hash of what it is for.

So any rank can draw any sample's numbers at any time, and no release of NumPy or PyTorch changes them.
"""

import zlib

import numpy as np
from numpy.typing import ArrayLike, NDArray

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)


def _mix(x: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """SplitMix64's step and output function (Steele, Lea and Flood, 2014)."""
    x = x + _GOLDEN
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> np.uint64(31))


def _hash(key: tuple[int | str, ...], items: ArrayLike) -> NDArray[np.uint64]:
    state = np.zeros(1, np.uint64)
    for part in key:
        state = _mix(state ^ np.uint64(zlib.crc32(part.encode()) if isinstance(part, str) else int(part) % 2**64))
    return _mix(state + _mix(np.asarray(items).astype(np.uint64)))


def uniform(key: tuple[int | str, ...], items: ArrayLike, count: int) -> NDArray[np.float64]:
    """[len(items), count] numbers in [0, 1). A row depends on the key and its own item alone."""
    bits = _mix(_hash(key, items)[:, None] + np.arange(count, dtype=np.uint64) * _GOLDEN)
    return (bits >> np.uint64(11)) * 2.0**-53


def permutation(key: tuple[int | str, ...], length: int) -> NDArray[np.int64]:
    return np.argsort(_hash(key, np.arange(length)))  # the hash is one-to-one, so there are no ties


def integer(key: tuple[int | str, ...]) -> int:
    """A seed of 32 bits, for code that draws from a generator of its own."""
    return int(_hash(key, [0])[0] >> np.uint64(32))


def sample(indices: NDArray[np.int64], most: int, purpose: str) -> NDArray[np.int64]:
    """At most this many, in their order. The choice is the same for every run on the data."""
    if len(indices) <= most:
        return indices
    return indices[np.sort(permutation((purpose,), len(indices))[:most])]
