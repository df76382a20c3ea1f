"""The base of every config section, and the value types that sections share.

A section is a frozen group of flat NeoX keys. The docstring under a field is its entry in the key reference.
"""

import os
import re
from typing import Annotated, Any, Literal, get_args, get_origin

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationInfo,
    field_validator,
    model_validator,
)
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

    @model_validator(mode="before")
    @classmethod
    def _read_short_forms(cls, given: Any) -> Any:
        """`fp16: true` and `optimizer: adam` name a block by its main key. Inside a block, null leaves the default."""
        if isinstance(given, bool) and "enabled" in cls.model_fields:
            return {"enabled": given}
        if isinstance(given, str) and "type" in cls.model_fields:
            return {"type": given}
        if not isinstance(given, dict):
            return given
        return {key: value for key, value in given.items() if not _leaves_default(cls.model_fields.get(key), value)}

    @field_validator("*", mode="before")
    @classmethod
    def _read_as_people_write(cls, value: Any, info: ValidationInfo) -> Any:
        assert info.field_name is not None
        field = cls.model_fields[info.field_name]
        leaves = _leaf_types(field.annotation)
        if isinstance(value, list) and len(value) == 1 and info.field_name.endswith(("_path", "_file")):
            value = value if tuple in leaves else value[0]
        if isinstance(value, str):
            return _read_text(value, leaves)
        if isinstance(value, bool):
            return _read_switch(value, field, leaves)
        if isinstance(value, int) and str in leaves and int not in leaves and float not in leaves:
            return str(value)  # a run or folder named by a number
        if isinstance(value, float) and int in leaves and value.is_integer():
            return int(value)
        if isinstance(value, float) and str in leaves and not {int, float} & set(leaves):
            raise ValueError(f"YAML reads this as the number {value}, which loses its spelling; put it in quotes")
        return value


ConfigSection = Section  # its name in the Python API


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


def _leaves_default(field: FieldInfo | None, value: Any) -> bool:
    """Whether `value` is a null for a key that has a default in its place."""
    if field is None or field.is_required() or not (value is None or value == "None"):
        return False
    leaves = _leaf_types(field.annotation)
    return type(None) not in leaves and (value is None or not {str, tuple, "none"} & set(leaves))


def _read_text(text: str, leaves: list[Any]) -> Any:
    word = text.strip().lower().replace("-", "_")
    choices = {leaf.lower().replace("-", "_"): leaf for leaf in leaves if isinstance(leaf, str)}
    if word in choices:
        return choices[word]
    is_text = bool({str, tuple} & set(leaves))
    # Where a number has no default it is worked out, which DeepSpeed's configs ask for with "auto".
    unset = ("none", "null", "auto") if int in leaves else ("none", "null")
    if type(None) in leaves and (text == "None" or (word in unset and not is_text)):
        return None
    if is_text:
        return text
    if float in leaves and re.fullmatch(r"[-+]?[0-9]+,[0-9]+(e[-+]?[0-9]+)?", text.strip(), re.IGNORECASE):
        raise ValueError(f"'{text}' has a comma; write a decimal point, and no separator of thousands")
    if int in leaves:
        return whole_number_in(text.strip())
    return text.strip() if bool in leaves else text


def _read_switch(value: bool, field: FieldInfo, leaves: list[Any]) -> Any:
    block = inner_section(field)
    if any(leaf is bool or isinstance(leaf, bool) for leaf in leaves) or (block and "enabled" in block.model_fields):
        return value
    if not value and "none" in leaves:
        return "none"
    if not value and type(None) in leaves and (block or (int in leaves and str not in leaves)):
        return None
    advice = ". YAML also reads yes, no, on and off so; put such a name in quotes" if str in leaves else ""
    raise ValueError(f"true or false is not valid here{advice}")


def whole_number_in(text: str) -> int | str:
    """Read `143,000` or a quoted `5e8` as the integer that it is."""
    if re.fullmatch(r"[1-9][0-9]{0,2}([,\s][0-9]{3})+", text):
        text = re.sub(r"[,\s]", "", text)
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
PositiveOrOff = Annotated[Positive | None, BeforeValidator(lambda value: None if value in (0, -1) else value)]
Count = Annotated[int, Field(ge=0)]
NonNegative = Annotated[float, Field(ge=0)]
Fraction = Annotated[float, Field(ge=0, le=1)]
FilePath = Annotated[str, AfterValidator(_not_blank)]
