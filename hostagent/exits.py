"""Exit codes. Scripts rely on them."""

from enum import IntEnum


class Exit(IntEnum):
    DONE = 0
    FAILED = 1
    INVALID = 2
    REFUSED = 3
    ROLLED_BACK = 4
    UNKNOWN = 5
