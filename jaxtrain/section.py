"""What every section of the config has in common."""

from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field

Count = Annotated[int, Field(gt=0, lt=2**31)]
Natural = Annotated[int, Field(ge=0, lt=2**31)]
Positive = Annotated[float, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]
Fraction = Annotated[float, Field(ge=0, le=1)]
BelowOne = Annotated[float, Field(ge=0, lt=1)]
Text = Annotated[str, Field(pattern=r"^[^\x00]+$")]


class Section(BaseModel):
    """Immutable, with no unknown keys and no conversions between types.

    In a discriminated union of sections, the first is the one that an absent name selects.
    """

    model_config = ConfigDict(
        extra="forbid", frozen=True, strict=True, allow_inf_nan=False, use_attribute_docstrings=True
    )

    def fill(self, **defaults: Any) -> None:
        """For validators: gives keys that are None a default that follows from other keys."""
        for key, value in defaults.items():
            if getattr(self, key) is None:
                object.__setattr__(self, key, value)
