"""A container, as `podman inspect` or `docker inspect` describes it."""

from collections import deque
from typing import Any

from hostagent.importing import run_command
from hostagent.importing.launch import Launch, Option, noted

# The engine sets these itself.
AUTOMATIC = {"container", "HOME", "HOSTNAME", "PATH", "TERM"}


def launch(container: dict[str, Any], image_env: list[str] | None = None) -> Launch:
    settings, host = container["Config"], container["HostConfig"]
    env = dict(it.partition("=")[::2] for it in settings.get("Env") or ())
    mounts = [
        Option(
            "volume",
            f"{it.get('Name') or it['Source']}:{it['Destination']}{'' if it.get('RW', True) else ':ro'}",
        )
        for it in container.get("Mounts") or ()
        if it.get("Type") != "tmpfs"
    ]
    name = container["Name"].lstrip("/")
    # Podman keeps the very command. Only its relative paths and passed variables need filling in.
    if (words := settings.get("CreateCommand")) and (found := run_command.of_words(words, env)):
        typed = [it for it in found.options if it.name in ("volume", "mount")]
        if any(it.name == "mount" or it.value.startswith(".") for it in typed):
            found.options = [it for it in found.options if it not in typed] + mounts
        if any(it.name == "env-file" for it in found.options):
            found.options = [it for it in found.options if it.name != "env-file"] + _variables(env, image_env)
        found.name = name
        return found

    found = Launch(
        name, container.get("ImageName") or settings["Image"], [*_variables(env, image_env), *mounts]
    )
    entrypoint = settings.get("Entrypoint") or []
    found.entrypoint = entrypoint.split() if isinstance(entrypoint, str) else entrypoint
    found.command = settings.get("Cmd") or []
    words = []
    for target, bindings in (host.get("PortBindings") or {}).items():
        words += [
            f"--publish={it.get('HostIp') or '0.0.0.0'}:{it['HostPort']}:{target}" for it in bindings or ()
        ]
    for request in host.get("DeviceRequests") or ():
        ids, count = request.get("DeviceIDs"), request.get("Count", -1)
        words.append(f"--gpus=device={','.join(ids)}" if ids else f"--gpus={'all' if count < 0 else count}")
    words += [f"--{name}=host" for name in ("network", "ipc") if host.get(f"{name.title()}Mode") == "host"]
    words += [f"--shm-size={host['ShmSize']}"] if host.get("ShmSize", 0) > 64 * 2**20 else []
    words += [f"--security-opt={it}" for it in host.get("SecurityOpt") or ()]
    words += [f"--cap-add={it}" for it in host.get("CapAdd") or ()]
    words += [f"--ulimit={it['Name']}={it['Soft']}:{it['Hard']}" for it in host.get("Ulimits") or ()]
    words += [f"--device={it['PathOnHost']}" for it in host.get("Devices") or ()]
    words += ["--privileged"] if host.get("Privileged") else []
    words += [f"--user={settings['User']}"] if settings.get("User") else []
    found.options += run_command.read_options(deque(words))
    found.findings.append(
        noted("The container doesn't record its command, so its CPU and memory limits are left out.")
    )
    if image_env is None and env:
        found.findings.append(
            noted("env also holds the image's own variables.", "Remove those that you didn't set.")
        )
    return found


def _variables(env: dict[str, str], image_env: list[str] | None) -> list[Option]:
    pairs = (f"{name}={value}" for name, value in env.items() if name not in AUTOMATIC)
    return [Option("env", pair) for pair in pairs if pair not in (image_env or ())]
