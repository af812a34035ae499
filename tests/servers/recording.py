"""Keeps what real servers wrote, for the quick tier. HOSTAGENT_RECORD=1 renews the files."""

import os
import re
from pathlib import Path

from tests.machine.cache import CACHE

RECORDED = Path(__file__).with_name("recorded")


def record(name, lines):
    if os.environ.get("HOSTAGENT_RECORD"):
        text = re.sub(rf"{re.escape(str(CACHE))}/([a-z]+)[^/\s]*", r"/opt/\1", "\n".join(lines))
        text = re.sub(r"/tmp/[\w-]+/source/vendor", "/build", text)
        # A traceback's marks and a histogram's buckets are most of the text, and say nothing.
        kept = (line for line in text.splitlines() if not re.search(r"  [~^]+$|_bucket\{|_created", line))
        RECORDED.mkdir(exist_ok=True)
        (RECORDED / name).write_text("".join(f"{line.rstrip()}\n" for line in kept))
