"""The numbers of the patch formats, for code that only negotiates them."""

OLDEST_FORMAT = 2  # the oldest that is written, since edge-pulse 0.1.0 reads it
MOVES_FORMAT = 3  # it also adds the float8 dtypes
NEWEST_FORMAT = 3
