"""A profile with some knobs turned, and the edits that would make its file say the same."""

from collections.abc import Sequence
from typing import Any

from hostagent.config.editing import Edits
from hostagent.config.profile import Profile
from hostagent.runtimes.choices import Changes, Knob
from hostagent.runtimes.flags import Arguments, Flags


def edits(profile: Profile, knobs: Sequence[Knob], changes: Changes) -> Edits:
    """A key takes the place of any flag that says the same."""
    spellings, args = {knob.name: knob.flags for knob in knobs}, list(profile.args)
    keys: dict[str, str | list[str]] = {}
    for name, value in changes.items():
        flag = Flags(args).find(*spellings.get(name, ()))
        if not name.startswith("-"):
            keys[name], rest = value, Arguments(args)
            _ = rest.take(*spellings.get(name, ())) or rest.take_switch(*spellings.get(name, ()))
            args = rest.rest
        elif flag and "=" in args[flag.position]:
            args[flag.position] = f"{flag.name}={value}"
        elif flag and flag.value is not None:
            args[flag.position + 1] = value
        else:
            args += [name, value]
    return keys if tuple(args) == profile.args else {**keys, "args": args}


def edited(profile: Profile, changed: Edits) -> Profile:
    """The values come from the runtime's own tables, so they need no check."""
    update: dict[str, Any] = {key: _typed(value) for key, value in changed.items()}
    if profile.draft and (tokens := update.pop("draft.tokens", None)):
        update["draft"] = profile.draft.model_copy(update={"tokens": tokens})
    return profile.model_copy(update=update)


def _typed(value: str | Sequence[str]) -> object:
    if not isinstance(value, str):
        return tuple(value)
    return int(value) if value.isdigit() else {"true": True, "false": False}.get(value, value)
