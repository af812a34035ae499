#!/usr/bin/python
from __future__ import annotations

import json
import os
import re
from pathlib import Path

from ansible.module_utils.basic import AnsibleModule
from ansible_collections.hostagent.host.plugins.module_utils.command import SCOPE, explained, hostagent

DOCUMENTATION = """
module: profiles
short_description: Lay down host.yaml and profiles, checked as a whole first
description:
  - Nothing is written unless C(hostagent check) passes these files. It restarts no model.
options:
  files:
    description: By name, with C(host) for host.yaml. Each is text or a mapping, or null to remove the file.
    type: dict
    required: true
  exclusive:
    description: Remove every other profile.
    type: bool
    default: false
  scope:
    description: Whose hostagent. By default, root means the system's and a user their own.
    type: str
    choices: [system, user]
"""


def main() -> None:
    own = {"files": {"type": "dict", "required": True}, "exclusive": {"type": "bool", "default": False}}
    module = AnsibleModule({**own, **SCOPE}, supports_check_mode=True)
    is_system = module.params["scope"] == "system" or (not module.params["scope"] and os.geteuid() == 0)
    home = Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config")
    folder = Path("/etc/hostagent") if is_system else home / "hostagent"

    paths = {it.stem: it for it in folder.glob("[!.#]*") if it.suffix.lower() in (".yaml", ".yml")}
    before = {name: path.read_bytes() for name, path in paths.items()}
    after = {name: it for name, it in before.items() if name == "host" or not module.params["exclusive"]}
    for name, content in module.params["files"].items():
        if not re.fullmatch(r"[A-Za-z0-9][\w.-]*", name, re.ASCII):
            module.fail_json(msg=f"No profile can be named {name!r}.")
        after.pop(name, None)
        if content is not None:
            # JSON is YAML, and the host may have no library for more.
            text = content if isinstance(content, str) else json.dumps(content, indent=2, ensure_ascii=False)
            after[name] = (text.rstrip("\n") + "\n").encode()

    (draft := Path(module.tmpdir, "draft")).mkdir()
    for name, content in after.items():
        (draft / f"{name}.yaml").write_bytes(content)
    checked = hostagent(module, f"--config={draft}", "check", allowed=(0, 2))
    # Someone else's broken profile spoils only itself.
    findings = [it for it in checked["findings"] if it["profile"] in (None, *module.params["files"])]
    if findings:
        module.fail_json(msg=explained({"findings": findings}), findings=findings)

    changed = sorted(name for name in {*before, *after} if before.get(name) != after.get(name))
    for name in () if module.check_mode else changed:
        path = paths.get(name, folder / f"{name}.yaml")
        if name in after:
            folder.mkdir(parents=True, exist_ok=True)
            module.atomic_move(str(draft / f"{name}.yaml"), str(path))
        else:
            path.unlink()
    diff = [
        {"before_header": name, "after_header": name}
        | {
            side: files.get(name, b"").decode(errors="replace")
            for side, files in (("before", before), ("after", after))
        }
        for name in changed
    ]
    module.exit_json(changed=bool(changed), files=changed, diff=diff)


if __name__ == "__main__":
    main()
