"""Where the names of earlier releases live now. Each still imports from its old path."""

import importlib
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType

# An old module, with the modules that have its names now.
MODULES = {
    "agent.api": ["agent.api.routes"],
    "agent.gateways": ["agent.gateway_control"],
    "agent.gateways.hold": ["agent.gateway_control.hold"],
    "agent.gateways.keeper": ["agent.gateway_control.keeper"],
    "agent.gateways.keys": ["agent.gateway_control.keys"],
    "agent.gateways.on_demand": ["agent.gateway_control.on_demand"],
    "agent.gateways.publisher": ["agent.gateway_control.publisher"],
    "agent.gateways.sockets": ["agent.gateway_control.sockets"],
    "agent.gateways.tables": ["agent.gateway_control.tables"],
    "agent.handover": ["agent.switch.handover"],
    "agent.lock": ["agent.switch.lock"],
    "agent.memory_check": ["agent.watch.memory_check"],
    "agent.metrics": ["agent.api.metrics"],
    "agent.operations": ["agent.switch.operations", "agent.results"],
    "agent.preflight": ["agent.switch.preflight"],
    "agent.resolve": ["agent.switch.resolve"],
    "agent.status": ["agent.api.status", "agent.api.past"],
    "agent.switch": ["agent.switch.transaction", "agent.switch.forward"],
    "agent.takeover": ["agent.switch.takeover"],
    "agent.transport": ["agent.api.transport"],
    "codec": ["base.codec"],
    "database": ["state.database"],
    "examining": ["host.examining"],
    "first_steps": ["importing.first_steps"],
    "host.cdi": ["host.gpu.cdi"],
    "host.nvml": ["host.gpu.nvml"],
    "listing": ["planning.listing"],
    "offline": ["cli.offline"],
    "records": ["state.records"],
    "service": ["host.service"],
    "sizes": ["base.sizes"],
    "store": ["state.store"],
    "weights": ["host.weights"],
}
RENAMED = {
    "agent.operations:Result": "hostagent.agent.results:Stored",
    "agent.takeover:farewell": "hostagent.agent.switch.takeover:warning_about_stopped_container",
    "codec:encoding_of": "hostagent.moved:_encoding_of",
}


def names_of(module: str) -> Callable[[str], object]:
    """A `__getattr__` for an old module."""
    old = module.removeprefix("hostagent.")

    def find(name: str) -> object:
        if f"{old}:{name}" in RENAMED:
            place, _, new_name = RENAMED[f"{old}:{name}"].partition(":")
            return getattr(importlib.import_module(place), new_name)
        if name == "__all__":
            return [public for home in _homes(old) for public in vars(home) if not public.startswith("_")]
        # Python asks a package for a submodule's name before it imports that submodule.
        is_submodule = _has_file(module, name)
        for home in () if name.startswith("_") or is_submodule else _homes(old):
            if hasattr(home, name):
                return getattr(home, name)
        raise AttributeError(f"module {module!r} has no attribute {name!r}")

    return find


def _homes(old: str) -> list[ModuleType]:
    return [importlib.import_module(f"hostagent.{home}") for home in MODULES[old]]


def _encoding_of(head: bytes) -> str:
    import json

    return json.detect_encoding(head)


def _has_file(package: str, name: str) -> bool:
    from importlib.util import find_spec

    return bool(vars(sys.modules[package]).get("__path__")) and find_spec(f"{package}.{name}") is not None


class OldPaths:
    """The last finder that Python asks, so it sees only what has no file."""

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        if name.startswith("hostagent.") and name.removeprefix("hostagent.") in MODULES:
            return ModuleSpec(name, self, is_package=True)  # type: ignore[arg-type]
        return None

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__getattr__"] = names_of(module.__name__)
