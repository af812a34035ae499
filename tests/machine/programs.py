"""Programs from conda-forge: llama.cpp, the Quadlet generator, and others by name."""

import asyncio

from tests.machine.cache import cached

PACKAGES = ["llama.cpp ==9222 cpu*", "podman ==5.8.2"]


def prefix():
    return environment("programs", PACKAGES)


def environment(name, packages):
    return cached(name, packages, lambda folder: asyncio.run(_install(folder, packages)))


def guest_python():
    """The same minor version as the test machine's."""
    return environment("python", ["python 3.13.* *_cp313", "pip"]) / "bin/python3"


def llama(tool):
    return prefix() / "bin" / f"llama-{tool}"


def quadlet():
    return prefix() / "libexec/podman/quadlet"


async def _install(folder, packages):
    import rattler

    machine = rattler.VirtualPackage.detect()
    records = await rattler.solve(["conda-forge"], packages, virtual_packages=machine)
    await rattler.install(records, folder, show_progress=False)
