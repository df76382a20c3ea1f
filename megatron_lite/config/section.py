"""The base of every config section, and the value types that sections share.

A section is a frozen group of flat NeoX keys. The docstring under a field is its entry in the key reference.
"""

import os
from typing import Annotated, Any, Literal, get_args, get_origin

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationInfo, field_validator
from pydantic.fields import FieldInfo


class KeyProblem(ValueError):
    """Raised by a check that spans keys, so that the message can say in which file each of them was set."""

    def __init__(self, message: str, *keys: str) -> None:
        super().__init__(message)
        self.keys = keys


class Section(BaseModel):
    model_config = ConfigDict(
        frozen=True, extra="forbid", use_attribute_docstrings=True, allow_inf_nan=False, protected_namespaces=()
    )

    @classmethod
    def default_of(cls, key: str) -> Any:
        return cls.model_fields[key].get_default(call_default_factory=True)

    @field_validator("*", mode="before")
    @classmethod
    def _read_as_people_write(cls, value: Any, info: ValidationInfo) -> Any:
        assert info.field_name is not None
        leaves = _leaf_types(cls.model_fields[info.field_name].annotation)
        if isinstance(value, str):
            choices = {leaf.lower(): leaf for leaf in leaves if isinstance(leaf, str)}
            if value.lower() in choices:
                return choices[value.lower()]
            if value == "None" and type(None) in leaves:
                return None
            if int in leaves and str not in leaves:
                return _whole_number_in(value)
        if isinstance(value, bool) and bool not in leaves:
            raise ValueError("true or false is not valid here")
        if str in leaves and int not in leaves and float not in leaves and isinstance(value, int):
            return str(value)  # a run or folder named by a number
        return value


def inner_section(field: FieldInfo) -> type[Section] | None:
    """The class of a key's value, if that is a block of keys."""
    members = (field.annotation, *get_args(field.annotation))
    return next((each for each in members if isinstance(each, type) and issubclass(each, Section)), None)


def _leaf_types(annotation: Any) -> list[Any]:
    """The types, and the literal values, that a union admits."""
    if get_origin(annotation) is Annotated:
        return _leaf_types(get_args(annotation)[0])
    if get_origin(annotation) is Literal:
        return list(get_args(annotation))
    if get_origin(annotation) in (None, tuple, dict):
        return [get_origin(annotation) or annotation]
    return [leaf for member in get_args(annotation) for leaf in _leaf_types(member)]


def _whole_number_in(text: str) -> int | str:
    """Read a quoted `5e8` as the integer that it is."""
    try:
        return int(text) if text.isdigit() else int(float(text)) if float(text).is_integer() else text
    except ValueError:
        return text


def _not_blank(path: str) -> str:
    if not path.strip() or "\0" in path:
        raise ValueError("this is not a path; give one, or leave the key out")
    return os.path.expanduser(path)


def _as_sequence(value: Any) -> Any:
    return value if isinstance(value, list | tuple) or value is None else [value]


ONE_OR_MANY = BeforeValidator(_as_sequence)

Positive = Annotated[int, Field(gt=0)]
Count = Annotated[int, Field(ge=0)]
NonNegative = Annotated[float, Field(ge=0)]
Fraction = Annotated[float, Field(ge=0, le=1)]
FilePath = Annotated[str, AfterValidator(_not_blank)]
