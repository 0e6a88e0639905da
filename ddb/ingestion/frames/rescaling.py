"""Convert the stored integers of a medical image to physical values."""

import numpy as np


def rescale_values(values: np.ndarray, slope: float, intercept: float) -> np.ndarray:
    """In native byte order. The dtype depends on the arguments' types and not on the pixels."""
    if (slope, intercept) == (1, 0):
        return values.astype(values.dtype.newbyteorder("="), copy=False)
    dtype = np.result_type(values.dtype, np.float32)
    return (values.astype(np.float64) * slope + intercept).astype(dtype)
