"""The model's name in a request's body. Every other byte passes unchanged, and nothing else is built."""

import itertools
import re
from typing import NamedTuple

import msgspec

from hostagent.gateway.refusal import Refusal

MAX_NAME_CHARACTERS = 512
# Tools and metadata may have keys named `model` too.
MAX_CANDIDATES = 16

_FORM_FIELD = re.compile(
    rb'(?i:content-disposition): form-data; name="?model"?\r\n'
    rb"(?:[^\r\n]{1,200}\r\n){0,4}\r\n([^\r\n]{0,512})\r\n"
)


class _Named(msgspec.Struct):
    model: str | None = None


class _Spelled(msgspec.Struct):
    model: msgspec.Raw


class Body(NamedTuple):
    content: bytearray
    model: str | None
    is_form: bool = False

    def naming(self, name: str) -> bytes | bytearray:
        content = self.content
        if self.is_form and (field := _FORM_FIELD.search(content)):
            return content[: field.start(1)] + name.encode() + content[field.end(1) :]
        spelled = bytes(msgspec.json.decode(content, type=_Spelled).model)
        candidates = re.finditer(rb'"model"\s*:\s*(' + re.escape(spelled) + rb")", content)
        for found in itertools.islice(candidates, MAX_CANDIDATES):
            view = memoryview(content)
            renamed = b"".join((view[: found.start(1)], msgspec.json.encode(name), view[found.end(1) :]))
            if msgspec.json.decode(renamed, type=_Named).model == name:
                return renamed
        raise Refusal(400, "bad_request", f"Put model first in the body, or ask for {name}.")


def parse(content: bytearray, content_type: str, may_be_anything: bool) -> Body:
    if content_type == "multipart/form-data":
        field = _FORM_FIELD.search(content)
        return Body(content, field[1].decode(errors="replace") if field else None, is_form=True)
    try:
        model = msgspec.json.decode(content, type=_Named).model
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        if may_be_anything:
            return Body(content, None)
        cause = str(error) if isinstance(error, msgspec.DecodeError) else type(error).__name__
        raise Refusal(400, "bad_request", f"The body isn't a usable JSON object: {cause}") from None
    if model and len(model) > MAX_NAME_CHARACTERS:
        raise Refusal(400, "bad_request", f"A model's name may have {MAX_NAME_CHARACTERS} characters.")
    return Body(content, model or None)
