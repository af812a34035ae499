"""The containers of OpenShift and Kubernetes manifests, KServe's among them."""

import re
from collections.abc import Iterator
from typing import Any

from hostagent.importing.launch import Launch, Option, gap, left_out

Json = dict[str, Any]
NOT_NEEDED = {"name", "image", "command", "args", "env", "resources", "ports", "imagePullPolicy"}
KSERVE_MODEL_FOLDER = "/mnt/models"


def launches(documents: list[Json]) -> list[Launch]:
    parts = [part for document in documents for part in _mappings(document)]
    containers = [
        part
        for part in parts
        if isinstance(part.get("image"), str) and {"args", "command", "env"} & part.keys()
    ]
    helpers = [container for part in parts for container in part.get("initContainers") or ()]
    service = next((part for part in parts if part.get("kind") == "InferenceService"), {})
    names = [document["metadata"].get("name") for document in (service, *documents) if "metadata" in document]
    containers = [container for container in containers if container not in helpers]
    found = [
        _launch(container, names[0] if names and len(containers) == 1 else container.get("name"), service)
        for container in containers
    ]
    for launch in found:
        launch.findings += (left_out(f"the init container {helper.get('name')}") for helper in helpers)
    return found


def _mappings(value: Any) -> Iterator[Json]:
    if isinstance(value, dict):
        yield value
    for item in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        yield from _mappings(item)


def _launch(container: Json, name: str | None, service: Json) -> Launch:
    # KServe lays an InferenceService's model over its runtime's container.
    model = service.get("spec", {}).get("predictor", {}).get("model", {})
    model = {} if model is container else model
    launch, env = Launch(name, container["image"]), dict[str, str]()
    for setting in (*container.get("env", ()), *model.get("env", ())):
        if reference := setting.get("valueFrom", {}).get("secretKeyRef"):
            launch.options.append(Option("secret", f"{reference['name']},type=env,target={setting['name']}"))
        else:
            env[setting["name"]] = (
                gap(setting["name"]) if "valueFrom" in setting else setting.get("value", "")
            )
    launch.options += (Option("env", f"{variable}={value}") for variable, value in env.items())

    def expanded(word: str) -> str:
        word = re.sub(r"\$\((\w+)\)", lambda match: env.get(match[1], match[0]), word)
        return word.replace("{{.Name}}", name or gap("name"))

    launch.entrypoint = list(map(expanded, container.get("command", ())))
    launch.command = list(map(expanded, (*container.get("args", ()), *model.get("args", ()))))
    if (uri := model.get("storageUri", "")).startswith("hf://"):
        launch.model = uri.removeprefix("hf://")
    elif uri:
        launch.findings.append(
            left_out("storageUri", f"Put the weights at {KSERVE_MODEL_FOLDER}, or change model.")
        )

    resources = model.get("resources") or container.get("resources", {})
    amounts = {**resources.get("requests", {}), **resources.get("limits", {})}
    if count := amounts.pop("nvidia.com/gpu", None):
        launch.options.append(Option("gpus", count))
    launch.findings += (
        left_out(f"the {amount} limit of {amounts[amount]}", "Add it to podman_args if you want it.")
        for amount in amounts
    )
    for mount in container.get("volumeMounts", ()):
        launch.findings.append(
            left_out(f"the volume at {mount['mountPath']}", "Add it to volumes if the server needs it.")
        )
    launch.findings += (left_out(key) for key in container if key not in {*NOT_NEEDED, "volumeMounts"})
    return launch
