"""`upgrade --to`: how a client names an image to the daemon, and how the profile takes it afterwards.

Whoever can name an image can run any code as the daemon's user. So the socket carries only the name of a
note, and the note is in the configuration folder, where only those who may change profiles can write.
"""

import contextlib
import json
import os
import re
import secrets
from collections.abc import Iterator
from pathlib import Path

from hostagent.config import document
from hostagent.config.names import is_yaml
from hostagent.config.profile import parse_image
from hostagent.config.values import BadValue
from hostagent.findings import Invalid, Refused

NOTE_PATTERN = r"^[0-9a-f]{32}$"


def meant_by(image_or_tag: str, present: str) -> str:
    """A tag or a digest belongs to the repository that the profile names."""
    given, repository = image_or_tag.strip(), re.sub(r"(:[\w.-]+)?(@.*)?$", "", present)
    if given.lstrip("@").startswith("sha256:"):
        given = f"{repository}@{given.lstrip('@')}"
    elif "/" not in given and not re.fullmatch(r"[0-9a-f]{64}", given):
        given = f"{repository}:{given.removeprefix(':')}"
    return _checked(given)


def file_of(folder: Path, profile: str) -> Path:
    return next(path for path in folder.iterdir() if is_yaml(path) and path.stem == profile)


@contextlib.contextmanager
def noted(profile_file: Path, image: str) -> Iterator[str]:
    """Gives the note's name. It first makes sure that the profile could take the image."""
    _with_image(profile_file, image)
    note = _note(profile_file.parent, profile_file.stem, name := secrets.token_hex(16))
    with _writing(profile_file):
        os.close(os.open(profile_file, os.O_WRONLY))
    with _writing(note.parent):
        note.write_text(image)
    try:
        yield name
    finally:
        note.unlink(missing_ok=True)


def read_note(folder: Path, profile: str, name: str) -> str:
    try:
        return _checked(_note(folder, profile, name).read_text(errors="replace"))
    except OSError as error:
        message = f"{folder} has no note that names an image for {profile}."
        raise Refused.of("file-unreadable", message, "Run `hostagent upgrade --to` on that host.") from error


def write(profile_file: Path, image: str) -> None:
    """In place, so that the file keeps its owner, its label and its links."""
    content = _with_image(profile_file, image)
    with _writing(profile_file), profile_file.open("r+b") as file:
        file.truncate(file.write(content))


def _with_image(path: Path, image: str) -> bytes:
    content = document.read_bytes(path)
    before = document.parse(path, content)
    lines, first = document.decode(path, content).split("\n"), before.lines.get(("image",), 1) - 1
    value = re.escape(str(before.values.get("image")).strip())
    # The value is the first word after the key that isn't in a comment.
    pattern = rf"""(?i:(image['"]?\s*:(?:#.*\n|[\s'">|+-]|&\S+)*)){value}"""
    rest = re.sub(pattern, lambda found: found[1] + image, "\n".join(lines[first:]), count=1)
    edited = "\n".join([*lines[:first], rest]).encode(json.detect_encoding(content))
    after = document.parse(path, edited).values
    if str(after.get("image")).strip() != image or {**after, "image": ""} != {**before.values, "image": ""}:
        message = (
            "The image can't be changed by itself, since the file shares it through an anchor or an alias."
        )
        raise Invalid(before.finding(("image",), "bad-value", message, "Write it as `image: NAME`."))
    return edited


def _note(folder: Path, profile: str, name: str) -> Path:
    return folder / f".{profile}.upgrade-{name}"


def _checked(image: str) -> str:
    try:
        return parse_image(image)
    except BadValue as error:
        raise Invalid.of("bad-value", error.message, error.fix) from error


@contextlib.contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        fix = "Only someone who may change the profile can choose its image. Try sudo."
        raise Refused.of("file-unwritable", f"Can't write {path}: {error.strerror}.", fix) from error
