"""`--set key=value`, checked against a model's typed fields."""

from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from cwbench.support.errors import UserError, unknown

Model = TypeVar("Model", bound=BaseModel)


def parse_assignments(assignments: Iterable[str]) -> dict[str, str]:
    values = {}
    for assignment in assignments:
        key, equals, value = assignment.partition("=")
        if not equals:
            raise UserError(f"--set {assignment!r} has no value. Write --set key=value.")
        values[key.strip().replace("-", "_")] = value.strip()
    return values


def under(prefix: str, settings: Mapping[str, Any]) -> dict[str, Any]:
    """The settings spelled `prefix.key`, without the prefix. The prefix "" gives the bare ones."""
    split = ((*key.replace("-", "_").rpartition("."), value) for key, value in settings.items())
    return {key: value for owner, _, key, value in split if owner == prefix.replace("-", "_")}


def configure(model: type[Model], values: Mapping[str, Any]) -> Model:
    owner = getattr(model, "name", model.__name__.lower())
    passes_on = model.model_config.get("extra") == "allow"
    for key in () if passes_on else values.keys() - model.model_fields.keys():
        if not model.model_fields:
            raise UserError(f"{owner} has no settings, so {key!r} cannot be set.")
        raise unknown(f"{owner} setting", key, model.model_fields)
    try:
        return model(**values)
    except ValidationError as error:
        first = error.errors()[0]
        key = str(first["loc"][0]) if first["loc"] else "settings"
        given = f" cannot be {values[key]!r}" if key in values else ""
        raise UserError(f"{owner}: {key}{given}: {first['msg']}.") from None
