"""A decoder of Parquet pages, for numbers, strings and lists of them. `group.py` is the way in.

Nothing here trusts a file: each length and index is checked before it is used. Nothing here
explains a fault either. A function that meets anything unexpected returns `DECLINED`, and its
caller gives the column to pyarrow.

The loops work on addresses, and move whole words where they need only a few bytes. So every
buffer has `PADDING` spare bytes after its end, which may be read and written. No sum or product
may overflow, even for its low bits: numba lets the compiler assume that none does.
"""

DECLINED = -1
PADDING = 64
