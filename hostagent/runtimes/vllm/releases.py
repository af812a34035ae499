"""What changed between vLLM's releases, read from their sources."""

import re

from hostagent.runtimes.base import Release

FIRST_RELEASE_WITH = {
    "chunked-prefill": (0, 8),
    "attention-backend-flag": (0, 13),
    "draft-model": (0, 15),
    "triton-sampler": (0, 17),
    "shutdown-timeout": (0, 18),
    "default-fraction-0.92": (0, 20),
    "graphs-inside-budget": (0, 20),
    "extensible-kv-cache": (0, 34),
    "large-blocks": (0, 34),
}


def of_version(text: str) -> Release:
    found = re.match(r"v?((\d{1,3})\.(\d{1,3})\.\d{1,4}[\w.+]*)", text)
    # vLLM is at 0.x; other numbers, like Red Hat's 3.2.1, belong to the image.
    if not found or found[2] != "0":
        return Release(None, tuple(FIRST_RELEASE_WITH))
    number = (int(found[2]), int(found[3]))
    return Release(found[1], tuple(name for name, first in FIRST_RELEASE_WITH.items() if number >= first))
