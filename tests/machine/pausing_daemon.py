"""The installed daemon, which stops for good once it has recorded the step that /run/pause-at names."""

import sys
import threading
from pathlib import Path

sys.path.insert(0, "/usr/lib64/hostagent")

from hostagent.cli import main
from hostagent.state.store import Store


def pausing(record):
    def recorded(store, switch, *rest):
        result = record(store, switch, *rest)
        if not switch.outcome:
            with Path("/run/steps").open("a") as steps:
                print(switch.step, file=steps)
            if Path("/run/pause-at").exists() and Path("/run/pause-at").read_text().strip() == switch.step:
                Path("/run/paused").touch()
                threading.Event().wait()
        return result

    return recorded


for name in ("begin", "update", "update_when_possible", "commit"):
    setattr(Store, name, pausing(getattr(Store, name)))
main(["--system", "daemon"])
