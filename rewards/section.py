"""The base class of the config's sections."""

from pydantic import BaseModel, ConfigDict


class Section(BaseModel):
    """A frozen section of the config that rejects unknown keys.

    The string under each field becomes that key's entry in `docs/config.md`.
    """

    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True, use_attribute_docstrings=True
    )
