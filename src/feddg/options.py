"""The base of every group of settings, and the one message for a mistake in them."""

from typing import Any, TypeVar, get_args

from pydantic import BaseModel, ConfigDict, ValidationError

from feddg.errors import FedDGError, suggestion


class Options(BaseModel):
    """Immutable settings, in which an unknown key is an error.

    A record's setting hash leaves out values that equal their default, so that a new key
    changes no hash. A released default must therefore never change.
    """

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


T = TypeVar("T", bound=Options)


def validated(model: type[T], given: Any, prefix: str = "") -> T:
    """`prefix` is the dotted path of `given`, for the message."""
    try:
        return model.model_validate(given)
    except ValidationError as error:
        first = error.errors()[0]
        key = ".".join(map(str, filter(lambda part: part != "", [prefix, *first["loc"]])))
        if first["type"] == "extra_forbidden":
            nearest = suggestion(str(first["loc"][-1]), _keys_at(model, first["loc"][:-1]))
            raise FedDGError(f"unknown setting {key}{nearest}") from error
        if first["type"] == "missing":
            raise FedDGError(f"the setting {key} is missing") from error
        cause = "it should be a group of settings" if first["type"] == "model_type" else first["msg"]
        raise FedDGError(f"the setting {key} is {first['input']!r}: {cause[0].lower()}{cause[1:]}") from error


def _keys_at(model: type[Options], path: tuple[int | str, ...]) -> list[str]:
    for step in path:
        if field := model.model_fields.get(str(step)):
            kinds = (field.annotation, *get_args(field.annotation))
            model = next((kind for kind in kinds if isinstance(kind, type) and issubclass(kind, Options)), model)
    return list(model.model_fields)
