"""The manual's commands, to be run word for word."""

import re

from tests.machine.cache import CHECKOUT


def commands_under(page, heading):
    section = re.search(rf"(?ms)^## {heading}\n(.*?)(^## |\Z)", (CHECKOUT / f"docs/{page}.md").read_text())[1]
    return "".join(re.findall(r"(?s)```sh\n(.*?)```", section))
