"""Any container with a health URL: a reranker, a speech server, another model server."""

from collections.abc import Iterator
from urllib.parse import urlsplit

from hostagent.config.folder import Mistake
from hostagent.config.profile import Profile
from hostagent.findings import Invalid
from hostagent.runtimes.base import Launch, Runtime, Surroundings


class Container(Runtime):
    name = "container"
    keys = frozenset({"health"})
    default_probe = "health"

    def gpus(self, profile: Profile) -> tuple[str, ...]:
        return super().gpus(profile) if profile.gpus or profile.gpu_memory else ()

    def review(self, profile: Profile) -> Iterator[Mistake]:
        yield from super().review(profile)
        if self.standby_mode(profile) and profile.network == "host":
            message = (
                "On standby it needs a port of its own, which hostagent can't give it on the host's network."
            )
            yield Mistake(("standby",), "bad-value", message, "Remove standby, or network.")
        try:
            urlsplit(profile.health or "").port  # noqa: B018
        except ValueError:
            yield Mistake(("health",), "bad-value", "The port is out of range.", "Use one up to 65535.")

    def launch(self, profile: Profile, surroundings: Surroundings) -> Launch:
        url = urlsplit(profile.health or "/health")
        usual_port = surroundings.port if profile.network == "host" else surroundings.group_port
        port = url.port or (80 if url.scheme else usual_port)
        if profile.network == "host" and port != surroundings.port:
            message = (
                f"On the host's network, port {port} would be used, but the group has {surroundings.port}."
            )
            raise Invalid.of("port-clash", message, "Make the server and its group use the same port.")
        return Launch(profile.args, port, health_path=f"{url.path}?{url.query}" if url.query else url.path)
