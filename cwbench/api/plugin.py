"""What methods, tasks and metrics have in common."""

from typing import ClassVar

from pydantic import BaseModel, ConfigDict


class Plugin(BaseModel):
    """A named class whose typed fields are its settings. Its docstring describes it."""

    model_config = ConfigDict(
        frozen=True, extra="forbid", allow_inf_nan=False, use_attribute_docstrings=True
    )

    name: ClassVar[str]
