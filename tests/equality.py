"""`np.testing.assert_equal` for nested Python values, of which NumPy compares each one slowly."""

import numpy as np


def assert_equal(found, expected, message=""):
    """Equal text is quick to find, and has NaN equal to NaN. It would abridge a NumPy array."""
    if (text := repr(found)) != repr(expected) or "array(" in text or "..." in text:
        np.testing.assert_equal(found, expected, message)
