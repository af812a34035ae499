"""The services of a Compose file."""

import shlex
from collections.abc import Iterator
from typing import Any

from hostagent.config.document import Blank
from hostagent.importing.launch import Launch, Option, left_out
from hostagent.importing.shell import Shell

RENAMED = {
    "network_mode": "network", "working_dir": "workdir", "mem_limit": "memory", "cpuset": "cpuset-cpus",
    "devices": "device", "extra_hosts": "add-host", "stdin_open": "interactive", "labels": "label",
    "pull_policy": "pull", "logging": "log-driver", "stop_grace_period": "stop-timeout", "sysctls": "sysctl",
    "env_file": "env-file", "networks": "network", "userns_mode": "userns",
}  # fmt: skip


def launches(document: dict[str, Any], shell: Shell) -> list[Launch]:
    return [_launch(name, _interpolated(service, shell)) for name, service in document["services"].items()]


def _interpolated(value: Any, shell: Shell) -> Any:
    if isinstance(value, dict):
        return {key: _interpolated(item, shell) for key, item in value.items()}
    if isinstance(value, list):
        return [_interpolated(item, shell) for item in value]
    return value if isinstance(value, Blank) else "$".join(map(shell.interpolate, value.split("$$")))


def _launch(name: str, service: dict[str, Any]) -> Launch:
    service = {key: value for key, value in service.items() if not isinstance(value, Blank)}
    launch = Launch(name, service.pop("image", None) or f"localhost/{name}")
    launch.command, launch.entrypoint = (_words(service.pop(key, [])) for key in ("command", "entrypoint"))
    service.pop("container_name", None)
    if deploy := service.pop("deploy", None):
        resources = deploy.pop("resources", {})
        service["gpus"] = resources.get("reservations", {}).get("devices") or service.get("gpus", [])
        service |= {
            key: limit for key, limit in resources.get("limits", {}).items() if key in ("cpus", "memory")
        }
        launch.findings += (left_out(f"deploy.{key}") for key in deploy)
    launch.options += (option for key, value in service.items() for option in _options(key, value))
    return launch


def _words(value: str | list[str]) -> list[str]:
    return shlex.split(value.replace("\\\n", " ")) if isinstance(value, str) else list(value)


def _options(key: str, value: Any) -> Iterator[Option]:
    items = [value] if isinstance(value, str) else value
    match key, value:
        case "environment", dict():
            yield from (
                Option("env", name if isinstance(item, Blank) else f"{name}={item}")
                for name, item in value.items()
            )
        case "environment", _:
            yield from (Option("env", item) for item in items)
        case "ports", _:
            for item in items:
                parts = (
                    [item]
                    if isinstance(item, str)
                    else [item.get(part) for part in ("host_ip", "published", "target")]
                )
                yield Option("publish", ":".join(filter(None, parts)))
        case "volumes", _:
            for item in items:
                if isinstance(item, str):
                    yield Option("volume", item)
                else:
                    yield Option("mount", ",".join(f"{k}={v}" for k, v in item.items() if isinstance(v, str)))
        case "gpus", _:
            for item in items:
                ids = isinstance(item, dict) and ",".join(item.get("device_ids", ()))
                yield Option(
                    "gpus",
                    f"device={ids}" if ids else item if isinstance(item, str) else item.get("count", "all"),
                )
        case "ulimits", _:
            for name, entry in value.items():
                yield Option(
                    "ulimit",
                    f"{name}={entry}"
                    if isinstance(entry, str)
                    else f"{name}={entry['soft']}:{entry['hard']}",
                )
        case "healthcheck", _:
            yield Option("health-cmd", " ".join(_words(value.get("test", []))))
        case _, dict():
            yield from (Option(RENAMED.get(key, key.replace("_", "-")), f"{k}={v}") for k, v in value.items())
        case _:
            yield from (Option(RENAMED.get(key, key.replace("_", "-")), str(item)) for item in items)
