"""Compiled loops that release the GIL. Arrays in, arrays out.

numba does not check bounds. Each public function either checks its indices or says that it trusts
them, and then takes only indices that this package has computed or checked.
"""
