"""What stands in for a parameter's values and its gradient's pattern, so that neither has to be kept."""

from __future__ import annotations

import zlib
from typing import Any, NamedTuple

from gradbridge.evidence.measurements import exact_norm

_GLIMPSE_SIZE = 256


class Weight(NamedTuple):
    """A fingerprint of a parameter's values. The core compares two of them to see what an update did.

    norm: NaN or Inf if some value is.
    checksum: any number that changes when one value changes in its last bit, such as the sum of the bit
        patterns.
    glimpse: the values at `glimpse_indices` of the flattened parameter, as a NumPy array of real floats.
    """

    norm: float
    checksum: float
    glimpse: Any

    @classmethod
    def of(cls, values: Any) -> Weight:
        """Read an array on the host."""
        import numpy as np

        flat = np.ascontiguousarray(values).reshape(-1)
        glimpse = flat[glimpse_indices(flat.size)].real.astype(np.float64)
        return cls(exact_norm(flat), zlib.crc32(flat.view(np.uint8).data), glimpse)

    def equals(self, other: Weight) -> bool:
        """Whether both were read from the same values."""
        return self.checksum == other.checksum and self.glimpse.tolist() == other.glimpse.tolist()


def glimpse_indices(size: int) -> slice:
    """At most 256 evenly spaced places. The stride is odd, so that it does not stay in one column."""
    return slice(0, size, 1 if size <= _GLIMPSE_SIZE else -(-size // _GLIMPSE_SIZE) | 1)


class Silence(NamedTuple):
    """Which slices of a gradient are all zeros, as NumPy booleans. Units lie along one of the two axes."""

    first_axis: Any
    last_axis: Any

    @classmethod
    def of(cls, gradient: Any) -> Silence:
        """Read a dense array on the host that has at least one axis and one value."""
        import numpy as np

        zero = np.asarray(gradient) == 0
        return cls(zero.reshape(len(zero), -1).all(1), zero.reshape(-1, zero.shape[-1]).all(0))
