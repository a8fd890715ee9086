"""Compiled loops that release the GIL. Arrays in, arrays out.

Kernels do not check bounds. Each public function says what it trusts, and its callers check that.
"""
