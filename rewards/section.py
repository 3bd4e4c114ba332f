"""The base class of the config's sections."""

from typing import Any

from pydantic import BaseModel, ConfigDict, ValidatorFunctionWrapHandler, field_validator


class Section(BaseModel):
    """A frozen section of the config that rejects unknown keys.

    The string under each field becomes that key's entry in `docs/config.md`.
    """

    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True, use_attribute_docstrings=True
    )

    @field_validator("*", mode="wrap")
    @classmethod
    def _no_number_from_a_bool(cls, given: Any, convert: ValidatorFunctionWrapHandler) -> Any:
        value = convert(given)
        pairs = zip(given, value, strict=False) if isinstance(given, list | tuple) else [(given, value)]
        if any(isinstance(before, bool) and not isinstance(after, bool) for before, after in pairs):
            raise ValueError("expected a number, and not true or false")
        return value
