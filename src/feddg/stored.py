"""Checks a stored JSON file against what its reader needs."""

from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError

from feddg.errors import FedDGError


class Stored(BaseModel):
    model_config = ConfigDict(strict=True, allow_inf_nan=False, protected_namespaces=())


T = TypeVar("T", bound=Stored)


def checked(schema: type[T], content: Any, path: Path) -> T:
    try:
        return schema.model_validate(content)
    except ValidationError as error:
        first = error.errors()[0]
        key, cause = ".".join(map(str, first["loc"])), first["msg"].removeprefix("Value error, ")
        if first["type"] == "missing":
            raise FedDGError(f"{path} lacks {key}") from error
        cause = "should be an object" if first["type"] == "model_type" else cause.removeprefix("Input ")
        raise FedDGError(f"{path} is damaged: {f'its {key} ' * bool(key)}{cause}") from error
