"""Keeps what real servers wrote, for the quick tier. HOSTAGENT_RECORD=1 renews the files."""

import os
import re
from pathlib import Path

from tests.machine.cache import CACHE

RECORDED = Path(__file__).with_name("recorded")
# A traceback's marks, a histogram's buckets and the list of routes are most of the text, and say nothing.
BULK = re.compile(r"  [~^]+$|_bucket\{|_created|\] Route: /")


def record(name, lines):
    if os.environ.get("HOSTAGENT_RECORD"):
        text = re.sub(rf"{re.escape(str(CACHE))}/([a-z]+)[^/\s]*", r"/opt/\1", "\n".join(lines))
        text = re.sub(r"/tmp/[\w-]+/source/vendor", "/build", text)
        kept = (line for line in text.splitlines() if not BULK.search(line))
        RECORDED.mkdir(exist_ok=True)
        (RECORDED / name).write_text("".join(f"{line.rstrip()}\n" for line in kept))
