"""Runs `hostagent … --json`. Modules run on the host's own Python, which on RHEL 9 is 3.9."""

from __future__ import annotations

import json
from typing import Any

from ansible.module_utils.basic import AnsibleModule

SCOPE = {"scope": {"type": "str", "choices": ["system", "user"]}}


def hostagent(module: AnsibleModule, *arguments: str, allowed: tuple[int, ...] = (0,)) -> dict[str, Any]:
    """Fails the task, with the findings and their fixes, on any other exit code."""
    scope = [f"--{module.params['scope']}"] if module.params["scope"] else []
    command = [module.get_bin_path("hostagent", required=True), *scope, *arguments, "--json"]
    code, output, errors = module.run_command(command, expand_user_and_vars=False)
    try:
        result: dict[str, Any] = json.loads(output)
    except ValueError:
        module.fail_json(msg=errors.strip() or output, exit_code=code)
    if code not in allowed:
        module.fail_json(msg=explained(result), **{**result, "exit_code": code})
    return result


def explained(result: dict[str, Any]) -> str:
    lines = [f"{result['outcome']}."] if result.get("outcome") else []
    for it in result["findings"]:
        place = f"{it['file'].rpartition('/')[2]}:{it['line']}: " if it["file"] else ""
        lines.append(f"{place}{it['message']} {it['fix']}".strip())
    return " ".join(lines)


def options(module: AnsibleModule, *names: str) -> list[str]:
    values = {name.replace("_", "-"): module.params[name] for name in names}
    return [f"--{name}" if value is True else f"--{name}={value}" for name, value in values.items() if value]
