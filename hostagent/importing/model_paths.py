"""Where on the host a launch's models are."""

import os
import re
from pathlib import PurePosixPath
from typing import Any

from hostagent.config.profile import Mount
from hostagent.findings import Finding
from hostagent.importing import bare_server
from hostagent.importing.container import Container
from hostagent.importing.launch import Launch, gaps_in, noted
from hostagent.runtimes.base import Runtime
from hostagent.runtimes.flags import Arguments

HUB_CACHE = re.compile(r"/(huggingface(/hub)?|\.cache/llama\.cpp)$")
# Of vLLM's own image, and of Red Hat's.
IMAGE_HOMES = ("/root", "/opt/app-root/src", "/home/vllm")


class ModelPaths:
    def __init__(self, launch: Launch, container: Container, findings: list[Finding]) -> None:
        """It is made before the host's own variables are taken out, and adds to `findings`."""
        self._launch, self._container, self._findings = launch, container, findings
        self._own_cache = None if launch.image else _cache_named_by(container.env)

    def locate(self, settings: dict[str, Any], runtime: Runtime, arguments: Arguments) -> None:
        """hostagent mounts the files itself, so a volume that held only them goes."""
        container = self._container
        held = [volume for volume in container.volumes if HUB_CACHE.search(volume.target)]
        if arguments.has(*runtime.hub_flags):
            held = []
        for part in (settings, settings.get("draft", {})):
            if path := part.get("model"):
                if self._launch.image and path.endswith(".gguf"):
                    # Whatever the image's working folder is, a relative path must lead to a volume.
                    path = os.path.normpath(PurePosixPath("/", path))
                if mount := self.volume_with(path):
                    part["model"] = self._on_host(mount, path)
                    held.append(mount)
                elif self._launch.image and path.startswith("/") and not self._launch.model:
                    message = f"{path} is on no volume, and hostagent needs the model on the host."
                    self._findings.append(
                        Finding("model-location", message, "Set model to its path there.", "warning")
                    )
                elif not self._launch.image and bare_server.is_path(path, container.folder):
                    part["model"] = (
                        path if gaps_in(path.partition("/")[0]) else os.path.normpath(container.folder / path)
                    )
                    if (
                        part is settings
                        and runtime.weight_format != "gguf"
                        and not arguments.has("--served-model-name")
                    ):
                        settings.setdefault("served_name", path)
        if self._launch.model:
            settings["model"] = self._launch.model

        mentioned = " ".join([*arguments.rest, *container.env.values()])
        for mount in dict.fromkeys(held):
            if mount.target not in mentioned:
                container.volumes.remove(mount)
                self._findings.append(
                    noted(f"The volume at {mount.target} is gone: hostagent mounts the model itself.")
                )
        if not self._launch.image:
            container.volumes += bare_server.mount_paths(arguments.rest, container.folder)

    def hub_cache(self, arguments: Arguments) -> str | None:
        if downloads := arguments.peek("--download-dir"):
            arguments.take("--download-dir")
            self._findings.append(
                noted(f"--download-dir {downloads} is gone: hostagent fetches the model itself.")
            )
        if not self._launch.image:
            cache = downloads or self._own_cache
            return cache if cache and cache.startswith("/") and not gaps_in(cache) else None
        named = downloads or _cache_named_by(self._container.env)
        for inside in [named] if named else [f"{home}/.cache/huggingface/hub" for home in IMAGE_HOMES]:
            mount = self.volume_with(inside)
            if mount and mount.source.startswith("/") and not gaps_in(mount.source):
                return self._on_host(mount, inside)
        return None

    def volume_with(self, path: str) -> Mount | None:
        mounts = (volume for volume in self._container.volumes if f"{path}/".startswith(f"{volume.target}/"))
        return max(mounts, key=lambda volume: len(volume.target), default=None)

    def _on_host(self, mount: Mount, path: str) -> str:
        source = mount.source
        if re.fullmatch(r"[\w.-]+", source):
            fix = f"Check model against: podman volume inspect {source}"
            self._findings.append(
                Finding("model-location", f"The model is in the volume {source}.", fix, "warning")
            )
            source = f"/var/lib/containers/storage/volumes/{source}/_data"
        return (source + path.removeprefix(mount.target)).rstrip("/")


def _cache_named_by(env: dict[str, str]) -> str | None:
    home = env.get("HF_HOME") and f"{env['HF_HOME'].rstrip('/')}/hub"
    return env.get("HF_HUB_CACHE") or env.get("HUGGINGFACE_HUB_CACHE") or home
