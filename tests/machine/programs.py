"""llama.cpp and the Quadlet generator, from conda-forge."""

import asyncio

from tests.machine.cache import cached

PACKAGES = ["llama.cpp ==9222 cpu*", "podman ==5.8.2"]


def prefix():
    return cached("programs", PACKAGES, lambda folder: asyncio.run(_install(folder)))


def llama(tool):
    return prefix() / "bin" / f"llama-{tool}"


def quadlet():
    return prefix() / "libexec/podman/quadlet"


async def _install(folder):
    import rattler

    machine = rattler.VirtualPackage.detect()
    records = await rattler.solve(["conda-forge"], PACKAGES, virtual_packages=machine)
    await rattler.install(records, folder, show_progress=False)
