"""Which rows go to which rank and step: arithmetic on row counts, with no I/O and no threads.

A saved state is a position in this plan. Any change to a result here is a new state format.
"""
