"""Counts, sums and extremes of numbers, in one pass."""

import numpy as np

from merlin.loader.kernels.compiler import kernel, stand_in
from merlin.loader.kernels.memory import HostArray


def moments(data: HostArray, valid: HostArray | None) -> HostArray:
    """Five float64 rows, with an entry for each column of the matrix `data`.

    They are the count, the mean, the sum of squared deviations, the least and the greatest of the
    values that are `valid` and not NaN.
    """
    data = np.ascontiguousarray(data, np.float32 if data.dtype == np.float32 else np.float64).view()
    valid = np.ascontiguousarray(np.empty((0, 0), bool) if valid is None else valid).view()
    data.flags.writeable = valid.flags.writeable = False  # One compiled copy serves both.
    out = np.empty((5, data.shape[1]))
    _moments(data, valid, out)
    return out


@kernel
def _moments(data: HostArray, valid: HostArray, out: HostArray) -> None:
    all_valid = not len(valid)
    for place in range(data.shape[1]):
        # Sums of distances from one of the values lose no digits to a large mean.
        origin = np.float64(0)
        for row in range(len(data)):
            if (all_valid or valid[row, place]) and not np.isnan(data[row, place]):
                origin = np.float64(data[row, place])
                break
        count, total, squares, least, most = 0, np.float64(0), np.float64(0), origin, origin
        for row in range(len(data)):
            value = np.float64(data[row, place])
            counts = (all_valid or valid[row, place]) & (value == value)
            value = value if counts else origin
            count += counts
            total += value - origin
            squares += (value - origin) * (value - origin)
            least = value if value < least else least
            most = value if value > most else most
        shift = total / max(count, 1)
        out[0, place], out[1, place] = count, origin + shift
        out[2, place] = squares - total * shift
        out[3, place], out[4, place] = (least, most) if count else (np.inf, -np.inf)


@stand_in(_moments)
def _moments_in_numpy(data: HostArray, valid: HostArray, out: HostArray) -> None:
    for place in range(data.shape[1]):
        values = data[valid[:, place] if len(valid) else slice(None), place].astype(np.float64)
        if not len(values := values[~np.isnan(values)]):
            out[:, place] = 0, 0, 0, np.inf, -np.inf
            continue
        distances = values - values[0]
        # Unlike `sum`, this adds them one by one.
        total, squares = distances.cumsum()[-1], (distances * distances).cumsum()[-1]
        shift = total / len(values)
        out[:3, place] = len(values), values[0] + shift, squares - total * shift
        out[3:, place] = values[values.argmin()], values[values.argmax()]
