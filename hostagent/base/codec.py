"""Frozen values to JSON and back."""

from typing import Any, TypeVar

from pydantic import ConfigDict, TypeAdapter

T = TypeVar("T")

_adapters: dict[type, TypeAdapter[Any]] = {}


class Strict:
    """For what a client sends: an unknown key or a value of another type is refused."""

    __pydantic_config__ = ConfigDict(extra="forbid", strict=True)


def dump(value: Any, without: set[str] | None = None) -> str:
    return _adapter(type(value)).dump_json(value, exclude=without).decode()


def load(kind: type[T], text: str | bytes) -> T:
    value: T = _adapter(kind).validate_json(text)
    return value


def without_defaults(value: Any) -> Any:
    return _adapter(type(value)).dump_python(value, mode="json", exclude_defaults=True)


def _adapter(kind: type) -> TypeAdapter[Any]:
    if kind not in _adapters:
        _adapters[kind] = TypeAdapter(kind)
    return _adapters[kind]
