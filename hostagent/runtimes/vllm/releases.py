"""What changed between vLLM's releases, read from their sources."""

import re

from hostagent.runtimes.base import Release

FIRST_RELEASE_WITH = {
    "chunked-prefill": (0, 8),
    "attention-backend-flag": (0, 13),
    "draft-model": (0, 15),
    "backend-variable-removed": (0, 16),
    "triton-sampler": (0, 17),
    "shutdown-timeout": (0, 18),
    "default-fraction-0.92": (0, 20),
    "graphs-inside-budget": (0, 20),
    "extensible-kv-cache": (0, 34),
    "large-blocks": (0, 34),
}

# Run inside the image. It reads the source, since `vllm serve --help` wants a GPU.
LIST_FLAGS = r"""
import importlib.util, pathlib, re
root = pathlib.Path(importlib.util.find_spec("vllm").origin).parent
print(*re.findall(r"[\"'](--[a-z][a-z0-9-]+)[\"']", (root / "engine/arg_utils.py").read_text()), sep="\n")
for path in root.glob("entrypoints/**/cli_args.py"):
    text = path.read_text()
    for name in re.findall(r"(?m)^    ([a-z]\w+): .*=", text) + re.findall(r'"--([a-z-]+)"', text):
        print("--" + name.replace("_", "-"))
"""


def of_version(text: str) -> Release:
    found = re.match(r"v?((\d{1,3})\.(\d{1,3})\.\d{1,4}[\w.+]*)", text)
    # vLLM is at 0.x; other numbers, like Red Hat's 3.2.1, belong to the image.
    if not found or found[2] != "0":
        return Release(None, tuple(FIRST_RELEASE_WITH))
    number = (int(found[2]), int(found[3]))
    return Release(found[1], tuple(name for name, first in FIRST_RELEASE_WITH.items() if number >= first))
