"""Turns a profile into a revision, fetching its image and models where they are missing."""

from dataclasses import replace
from typing import Protocol

from hostagent import revision as revisions
from hostagent.agent import uses
from hostagent.agent.progress import Progress
from hostagent.agent.switch import tags
from hostagent.config.folder import Configuration
from hostagent.config.profile import ModelReference
from hostagent.findings import Finding, Refused
from hostagent.host import holds, model_files, weights
from hostagent.memory.traits import Traits
from hostagent.revision import Image, Model, Revision
from hostagent.runtimes import RUNTIMES
from hostagent.runtimes.base import Release
from hostagent.state.records import Fetched


class Uses(uses.State, uses.Containers, uses.Gpus, uses.ModelHub, Protocol): ...


class Resolver:
    def __init__(self, parts: Uses, configuration: Configuration, name: str) -> None:
        self._parts, self._name = parts, name
        self._profile = configuration.profile(name)
        self._host = configuration.valid_host()
        self._runtime = RUNTIMES[self._profile.runtime]

    def local(self) -> Revision:
        """From what this host has now. Whatever it lacks stays unpinned."""
        models = [self._local_model(reference) for reference in self._runtime.models(self._profile)]
        image = tags.image_of(self._parts, self._profile.image)
        return self._build(image and self._with_release(image), models)

    def fetch(
        self, known: Revision, progress: Progress, refresh_image: bool = False, refresh_models: bool = False
    ) -> Revision:
        """A refresh asks the registry or the hub whether the tag or the branch has moved."""
        image = known.image
        is_published = "/" in image.reference and not image.reference.startswith("localhost/")
        if is_published and (refresh_image or image.id is None):
            image = self._pull(image, progress)
        elif image.id is None:
            raise Refused.of(
                "image-missing", f"This host has no image {image.reference}.", "Build or load it."
            )
        image = self._with_release(image)
        models = [
            model
            if model.reference.is_path or (model.files and not refresh_models)
            else model_files.with_own_projector(self._download(model.reference, image.release, progress))
            for model in known.models
        ]
        for model in models:
            holds.hold(model)
        self._keep(image)
        return self._build(image, models)

    def same_image(self, pinned: Image, progress: Progress) -> Image:
        """One that another host had pinned."""
        podman = self._parts.podman
        if not (here := podman.find(pinned.exact_name)) and pinned.digest:
            here = self._pull(Image(pinned.exact_name), progress)
        elif not here:
            message = f"This host lacks {pinned.reference} ({pinned.exact_name[:12]}), which no registry has."
            raise Refused.of("image-missing", message, "Bring it with `podman save` and `podman load`.")
        self._keep(image := replace(pinned, id=here.id))
        if not podman.find(pinned.reference):
            podman.point_tag_at(image)
        return image

    def same_model(self, pinned: Model, release: Release, progress: Progress) -> Model:
        """One that another host had pinned. A file's time is whatever its copy has."""
        reference, weight_format = pinned.reference, self._runtime.weight_format
        if reference.is_path:
            model = model_files.pin(reference, weight_format)
            sizes = {file.name: file.size_bytes for file in model.files}
            if other := next(
                (file for file in pinned.files if sizes.get(file.name) != file.size_bytes), None
            ):
                message = f"{reference} has no {other.name} of {other.size_bytes:,} bytes, as it had."
                raise Refused.of("model-missing", message, f"Copy it, or run: hostagent switch {self._name}")
            return model
        exact = replace(reference, name=pinned.repository or reference.name, hub_revision=pinned.commit)
        model = replace(self._download(exact, release, progress), reference=reference)
        self._parts.store.set_model(model, weight_format)
        holds.hold(model)
        return model_files.with_own_projector(model)

    def _keep(self, image: Image) -> None:
        store = self._parts.store
        if (tag := self._parts.podman.keep(image)) and all(item.id != image.id for item in store.fetched()):
            store.add_fetched(Fetched("tag", str(image.id), tag, 0))

    def _pull(self, local: Image, progress: Progress) -> Image:
        podman, name = self._parts.podman, local.reference
        progress.step("pull", f"Pulling {name}")
        image = progress.run(lambda: podman.pull(name, progress.transfer(name)))
        if image.id != local.id:
            self._parts.store.add_fetched(Fetched("image", str(image.id), name, podman.size_bytes(image)))
        return image

    def _build(self, image: Image | None, models: list[Model]) -> Revision:
        traits = model_files.traits_of(models[0], self._runtime.weight_format) if models else Traits()
        return revisions.build(
            self._name, self._profile, self._host, self._parts.nvml.read, image, models, traits
        )

    def _with_release(self, image: Image) -> Image:
        store, query = self._parts.store, self._runtime.release_query(self._profile)
        if query is None:
            return image
        assert image.id
        release = store.release(self._runtime.name, image.id)
        if release is None or self._runtime.is_doubtful(release):
            output = self._parts.podman.output_of(image, *query)
            release = self._runtime.read_release(image.tag, output)
            if output:
                store.set_release(self._runtime.name, image.id, release)
        return replace(image, release=release)

    def _local_model(self, reference: ModelReference) -> Model:
        if reference.is_path:
            return self._as_pinned_before(model_files.pin(reference, self._runtime.weight_format))
        pinned = self._parts.store.model(reference, self._runtime.weight_format)
        is_here = pinned and not model_files.changed_file(pinned)
        return model_files.with_own_projector(pinned) if pinned and is_here else Model(reference)

    def _as_pinned_before(self, model: Model) -> Model:
        """Release 0.2.1 took fewer of a folder's files, and a profile that it pinned keeps its revision."""
        bare = tuple(file for file in model.files if not weights.is_accessory(file.name))
        if bare != model.files and (unit := self._parts.store.units().get(self._name)):
            earlier = replace(model, files=bare, projector="")
            return earlier if earlier in unit.models else model
        return model

    def _download(self, reference: ModelReference, release: Release, progress: Progress) -> Model:
        from hostagent.host.hub import Unreachable

        progress.step("download", f"Fetching {reference}")
        hub, weight_format = self._parts.hub(self._host), self._runtime.weight_format
        earlier = self._parts.store.model(reference, weight_format)
        try:
            listing = progress.run(
                lambda: hub.find(reference, weight_format, earlier.repository if earlier else None)
            )
        except Unreachable as error:
            if earlier or not (model := hub.cached(reference, weight_format)):
                raise
            progress.finding(
                Finding(error.findings[0].code, f"{error} Using the copy in the cache.", "", "warning")
            )
        else:
            spare = self._runtime.spare_files(self._profile, release, [file.name for file in listing.files])
            # Another profile may need what an earlier download brought.
            spare -= {file.name for file in earlier.files} if earlier else set()
            listing = replace(listing, files=tuple(file for file in listing.files if file.name not in spare))
            links = hub.absent(listing)
            model = progress.run(lambda: hub.download(listing, progress.transfer(listing.repository)))
            for link in links:
                name = f"{listing.repository}/{link.name}"
                self._parts.store.add_fetched(
                    Fetched("model", str(link.resolve()), name, link.stat().st_size, (str(link),))
                )
        self._parts.store.set_model(model, weight_format)
        return model


def require_intact(parts: uses.Containers, revision: Revision, may_be_touched: bool = False) -> None:
    """An old revision can run again only with the very image and weights that it had.

    A restore or a plain `cp` gives the same bytes a new time, but so do new weights of the same size.
    """
    take = f"take what is there now: hostagent switch {revision.profile}"
    if (change := model_files.worst_change(revision.models)) and change.kind != "touched":
        raise Refused.of("model-missing", f"{change}.", f"Put it back, or {take}")
    if change and not may_be_touched:
        raise Refused.of("model-missing", f"{change}.", f"If its bytes are the same, add --force. Or {take}")
    if parts.podman.find(revision.image.exact_name) is None:
        message = f"The image {revision.image.exact_name} is no longer here."
        raise Refused.of("image-missing", message, f"Put it back, or {take}")


def lost_weights(revision: Revision) -> str | None:
    return f"{change}." if (change := model_files.worst_change(revision.models)) else None
