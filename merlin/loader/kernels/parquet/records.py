"""What the decoder is told of each column and of its own buffers, and what it tells in return."""

from merlin.loader.kernels.machine import record_type

COLUMN = record_type(
    # How it is stored.
    "type",
    "stored_width",
    "value_level",  # The definition level of a value that exists.
    "item_level",  # The least definition level of an item: above 0 only in lists.
    # What is wanted of it.
    "width",
    "length",  # That of every list, or 0 for any.
    "can_fill",
    "fill",  # The bits that a null holds.
    # Which pages to decode, if not all. Its chunk then describes only those.
    "head",  # The bytes of the dictionary, at the chunk's start.
    "gap",  # The bytes that are skipped after it.
    "before",  # The rows of the pages that come before the wanted ones,
    "after",  # and after them.
    # Where its dictionary is kept from one call to the next, if anywhere.
    "dictionary",
    "dictionary_bytes",
    "entries",  # 0 until it has been put there.
    # Where to write it.
    "values",
    "valid",  # Written only if there are nulls.
    "offsets",
    "target",  # If not 0, the values are scattered there.
    "text",  # For strings, `values` are picks. These are the bytes of their pool,
    "text_room",
    "bounds",  # and its offsets.
    # What was found.
    "strings",
    "text_bytes",
    "is_ascii",
    "rows",
    "items",  # `DECLINED` unless all went well.
    "nulls",
)

WORK = record_type(
    # Buffers that all the chunks of a group take in turn, so that they stay in the cache.
    "stored",  # A chunk, as it is in the file.
    "pages",  # Its dictionary and one page, decompressed.
    "levels",  # A page's definition levels.
    "existing",  # A page's values, before its nulls are put among them.
    "values",  # A column, before it is scattered.
    "text_entries",  # See `text.py`.
    "text_numbers",  # 1, 2, 3 and so on: what a dictionary of strings is looked up in.
    "zstd_context",
    # What C gives.
    "zstd_start",
    "zstd_decompress",
    "zstd_bytes",
    "read",
    "read_bytes",  # How much of a file to read at once, where its chunks are small.
    "most_entries",
    # The current chunk.
    "header",  # The address of its current `PAGE`.
    "first_row",
    "dictionary",
    "entries",
)
