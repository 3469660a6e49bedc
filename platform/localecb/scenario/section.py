"""The base class of every group of settings."""

import re
from functools import lru_cache
from typing import Annotated, ClassVar

from pydantic import AfterValidator, BaseModel, ConfigDict


@lru_cache(maxsize=4096)
def normalize_field_name(name: str) -> str:
    """Return the canonical form of a column or field name: `Day Type` becomes `day_type`."""
    return re.sub(r"\W+", "_", name.casefold()).strip("_") or name.strip()


FieldName = Annotated[str, AfterValidator(normalize_field_name)]


class Changeable:
    """Marks a setting that `serve` may change for a trained version.

    Use it as `Annotated[float, Changeable]`, and only if learned state does not depend on it.
    """


class Section(BaseModel):
    """A group of settings. Each field's docstring is its entry in the reference."""

    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        allow_inf_nan=False,
        use_attribute_docstrings=True,
        coerce_numbers_to_str=True,
    )
    is_changeable: ClassVar[bool] = False
    """True if every setting of the section is `Changeable`."""
