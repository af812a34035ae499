"""`extends`: a profile that states only what differs from another."""

from collections.abc import Callable, Collection
from dataclasses import replace

from hostagent.config import values
from hostagent.config.document import Blank, Document, Value
from hostagent.findings import Invalid, suggest

MAX_ANCESTORS = 8
# These name or describe the one profile that has them.
NOT_INHERITED = ("container", "description", "extends")


def with_ancestors(document: Document, names: Collection[str], read: Callable[[str], Document]) -> Document:
    chain = [document]
    while (name := _parent_of(chain[-1])) is not None:
        if name not in names:
            message = f"There is no profile {values.quoted(name)} to extend."
            raise Invalid(chain[-1].finding(("extends",), "unknown-profile", message, suggest(name, names)))
        stems = [each.path.stem for each in chain]
        if name in stems or len(chain) > MAX_ANCESTORS:
            problem = "goes in a circle" if name in stems else f"has more than {MAX_ANCESTORS} steps"
            message = f"The chain {' → '.join([*stems, name])} {problem}."
            raise Invalid(chain[-1].finding(("extends",), "bad-value", message, "Remove one `extends`."))
        chain.append(read(name))
    merged = chain.pop()
    while chain:
        merged = _over(chain.pop(), merged)
    return merged


def _parent_of(document: Document) -> str | None:
    name = document.values.get("extends")
    if not isinstance(name, str | None):
        message = "extends: Expected the name of one profile."
        raise Invalid(document.finding(("extends",), "bad-value", message, "Write it like `extends: chat`."))
    if name is None or isinstance(name, Blank):
        return None
    return name.strip().removesuffix(".yaml").removesuffix(".yml")


def _over(child: Document, parent: Document) -> Document:
    inherited = {key: value for key, value in parent.values.items() if key not in NOT_INHERITED}

    def is_inherited(place: tuple[str | int, ...]) -> bool:
        own = child.values.get(str(place[0]))
        is_merged = isinstance(own, dict) and len(place) > 1 and place[1] not in own
        return place[0] in inherited and (own is None or is_merged)

    places = list(filter(is_inherited, parent.lines))
    return replace(
        child,
        values=inherited | {key: _merged(value, inherited.get(key)) for key, value in child.values.items()},
        lines={place: parent.lines[place] for place in places} | child.lines,
        origins={place: parent.origins.get(place, parent.path) for place in places},
        duplicates=(*parent.duplicates, *child.duplicates),
    )


def _merged(own: Value, inherited: object) -> Value:
    """A mapping changes only the keys that it has, and `null` takes one away. Anything else replaces."""
    if not (isinstance(own, dict) and isinstance(inherited, dict)):
        return own
    removed = {key for key, value in own.items() if isinstance(value, Blank) and key in inherited}
    return {key: value for key, value in (inherited | own).items() if key not in removed}
