#!/usr/bin/python
from __future__ import annotations

from ansible.module_utils.basic import AnsibleModule
from ansible_collections.hostagent.host.plugins.module_utils.command import SCOPE, hostagent, options

DOCUMENTATION = """
module: active
short_description: Make a profile the one that its group runs
description:
  - Runs C(hostagent switch), and waits behind any other switch. A refusal or a rollback fails the task.
  - In check mode it runs the same checks, and the diff is the unit's.
options:
  profile:
    description: The profile's name.
    type: str
    required: true
  take_over:
    description: Stop a hand-started container that holds the port.
    type: bool
    default: false
  force:
    description: Go on even if it doesn't seem to fit the GPUs.
    type: bool
    default: false
  scope:
    description: Whose hostagent. By default, root means the system's and a user their own.
    type: str
    choices: [system, user]
"""


def main() -> None:
    switches = {name: {"type": "bool", "default": False} for name in ("take_over", "force")}
    module = AnsibleModule(
        {"profile": {"type": "str", "required": True}, **switches, **SCOPE}, supports_check_mode=True
    )
    if (profile := module.params["profile"]).startswith("-"):
        module.fail_json(msg=f"No profile can be named {profile}.")
    command = ["switch", profile, *options(module, *switches)]

    plan = hostagent(module, *command, "--dry-run")
    groups = hostagent(module, "status", allowed=(0, 1))["groups"]
    group = next(it for it in groups if it["name"] == plan["group"])
    # A model on demand that merely sleeps is already the active one.
    is_asleep = (group.get("gateway") or {}).get("on_demand") and group["state"] == "stopped"
    if not plan["changes"] or (is_asleep and group["revision"] and group["revision"] == plan["revision"]):
        module.exit_json(changed=False, **plan)
    diff = [{"before": f"{group['profile']}\n", "after": f"{profile}\n"}, {"prepared": plan["unit_diff"]}]
    result = plan if module.check_mode else hostagent(module, *command, "--wait")
    module.exit_json(changed=result.get("outcome") != "unchanged", diff=diff, **result)


if __name__ == "__main__":
    main()
