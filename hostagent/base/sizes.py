"""Byte counts, as people read them."""

KIB = 1024
MIB = 1024 * KIB
GIB = 1024 * MIB


def format_bytes(count: float) -> str:
    if abs(count) >= GIB:
        return f"{count / GIB:.{1 if abs(count) >= 10 * GIB else 2}f} GiB"
    return f"{count / MIB:.0f} MiB" if abs(count) >= MIB else f"{count / KIB:.0f} KiB"
