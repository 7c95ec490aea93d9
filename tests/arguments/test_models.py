"""Tools whose arguments are a pydantic model."""

import enum
import re
from collections.abc import Callable
from dataclasses import dataclass
from datetime import date, datetime
from decimal import Decimal
from functools import reduce
from operator import or_
from typing import Annotated, Literal, TypedDict
from uuid import UUID

import pytest
from pydantic import (
    AfterValidator,
    AliasPath,
    BaseModel,
    BeforeValidator,
    Field,
    HttpUrl,
    TypeAdapter,
    create_model,
    model_validator,
)
from pydantic_core import PydanticCustomError

from tests.arguments.refusals import encode, refusal
from toolbus_executor.arguments import Arguments


class Colour(enum.Enum):
    RED = "red"


class Cat(BaseModel):
    kind: Literal["cat"]
    born: date | None = None


class Dog(BaseModel):
    kind: Literal["dog"]


class Tree(BaseModel):
    children: list["Tree"] = []  # noqa: UP037


def one(annotation, default=...):
    return Arguments.from_model(create_model("One", a=(annotation, default)))


Pet = Annotated[Cat | Dog, Field(discriminator="kind")]


type Line = int
type Share = float
Level = enum.IntEnum("Level", "LOW")


class Speed(enum.Enum):
    NORMAL = 1.0


class Robin(BaseModel):
    kind: Literal[Colour.RED]


@pytest.mark.parametrize(
    ("annotation", "sent", "value"),
    [
        (date, "2027-01-02", date(2027, 1, 2)),
        (Decimal, 19.99, Decimal("19.99")),
        (Decimal, "12345678901234567.89", Decimal("12345678901234567.89")),
        (Decimal, "1E-8", Decimal("0.00000001")),
        (Colour, "red", Colour.RED),
        (Literal[Colour.RED], "red", Colour.RED),
        (Literal[Speed.NORMAL], 1, Speed.NORMAL),
        (Literal[enum.Enum("Rank", "FIRST").FIRST] | bool, True, True),
        (Annotated[Literal[Colour.RED], BeforeValidator(lambda text: Colour(text))], "red", Colour.RED),
        (Annotated[Robin | Dog, Field(discriminator="kind")], {"kind": "red"}, Robin(kind=Colour.RED)),
        (float, 3.0, 3.0),
        (Literal[3], 3.0, 3),
        (tuple[int, str], [1.0, "a"], (1, "a")),
        (dict[int, bool], {"1": True}, {1: True}),
        (dict[Line, Line], {"1": 2}, {1: 2}),
        (dict[Share, bool], {"0.5": True}, {0.5: True}),
        (dict[Level, Level], {"1": 1}, {Level.LOW: Level.LOW}),
        (dict[Colour, Colour], {"red": "red"}, {Colour.RED: Colour.RED}),
        (Pet, {"kind": "dog"}, Dog(kind="dog")),
        (Annotated[str, Field(pattern=re.compile("^abc$", re.IGNORECASE))], "ABC", "ABC"),
        (Annotated[str, Field(pattern=r"^\w+$")], "Zoë", "Zoë"),
    ],
)
def test_the_handler_gets_real_types(annotation, sent, value):
    assert repr(one(annotation).read(encode({"a": sent}))[1].a) == repr(value)


@pytest.mark.parametrize(
    ("annotation", "sent", "said"),
    [
        (date, "SECRET", '"a": Input should be a valid date'),
        (date, 0, '"a" must be a string'),
        (datetime, "20270102", '"a" must be a string, in the format "date-time"'),
        (list[date], ["x"] * 60_000, '"a[0]": Input should be a valid date'),
        (UUID, "SECRET", '"a": Input should be a valid UUID.'),
        (HttpUrl, "secret://x", "URL scheme should be"),
        (Decimal, "1e999999999", '"a" must be a number or a string'),
        (Decimal, "1e100", '"a" must be a number or a string'),
        (Decimal, "NaN", '"a" must be a number or a string'),
        (Colour, "SECRET", '"a" must be one of ["red"]'),
        (dict[int, int], {"1": 5, "01": 6}, "[1-9]"),
        (dict[Level, int], {"2": 5}, '["1"]'),
        (bool, 1, '"a" must be a boolean'),
        (Pet, {"kind": "SECRET"}, '"a.kind" must be "cat" or "dog"'),
        (Pet, {"kind": "cat", "born": "SECRET"}, '"a.born": Input should be a valid date'),
        (Tree, {"children": [{"z": 1}]}, '"a.children[0].z" is an unknown field'),
    ],
    ids=lambda value: str(value)[:20],
)
def test_refusals(annotation, sent, said):
    assert said in refusal(one(annotation), {"a": sent})


def test_a_decimal_is_never_rounded_on_the_way():
    assert '"a" has more digits' in refusal(one(Decimal), b'{"a":12345678901234567.89}')


def test_a_recursive_model_lists_its_fields_at_the_root():
    assert Arguments.from_model(Tree).fields == ("children",)


def test_a_field_goes_by_its_alias_alone():
    arguments = one(int, Field(0, alias="accountId"))
    assert arguments.fields == ("accountId",)
    assert arguments.read(b'{"accountId":1}')[1].a == 1
    assert '"a" is an unknown field' in refusal(arguments, {"a": 1})


def test_canonical_json_comes_before_validators():
    canonical, value = one(Annotated[str, AfterValidator(str.upper)]).read(b'{"a":"x"}')
    assert (canonical, value.a) == (b'{"a":"x"}', "X")


def quotes(value):
    raise ValueError(f"{value.lower()} is taken")


def converts(value):
    return int(value)


def custom(value):
    raise PydanticCustomError("taken", f"{value} is taken")


def disguised(value):
    raise PydanticCustomError("value_error", "{reason}", {"reason": value})


@pytest.mark.parametrize("check", [quotes, converts, custom, disguised])
def test_a_validators_message_is_withheld_when_it_may_hold_the_value(check):
    assert "own check" in refusal(one(Annotated[str, AfterValidator(check)]), {"a": "SECRET"})


def test_a_validators_fixed_message_reaches_the_model():
    class Span(BaseModel):
        start: int
        end: int

        @model_validator(mode="after")
        def ordered(self):
            if self.end < self.start:
                raise ValueError("end must not be before start")
            return self

    assert "end must not be before start" in refusal(Arguments.from_model(Span), {"start": 2, "end": 1})


def test_a_validators_own_fault_passes_through():
    fault = KeyError("bug")

    def broken(value):
        raise fault

    with pytest.raises(KeyError) as caught:
        one(Annotated[int, AfterValidator(broken)]).read(b'{"a":1}')
    assert caught.value is fault


def test_a_model_that_no_schema_describes_is_refused():
    with pytest.raises(ValueError, match="One has no JSON Schema"):
        one(Callable[[], int])
    with pytest.raises(ValueError, match="AliasPath"):
        one(int, Field(0, validation_alias=AliasPath("x", 0)))


def test_a_null_in_a_large_union_is_tried_only_on_its_own_branch():
    branches = [create_model(f"B{n}", kind=(Literal[f"k{n}"], ...), note=(str, "")) for n in range(100)]
    union = Annotated[reduce(or_, branches), Field(discriminator="kind")]
    arguments = Arguments.from_model(create_model("Args", steps=(list[union], ...)))

    canonical, _ = arguments.read(encode({"steps": [{"kind": "k99", "note": None}] * 2}))

    assert canonical == b'{"steps":[{"kind":"k99"},{"kind":"k99"}]}'
    assert len(arguments._rules._validators) < 10


class Whole(BaseModel):
    order: str


class Part(Whole):
    amount: Decimal = Field(gt=0, decimal_places=2)


@dataclass
class PlainWhole:
    order: str


class WholeDict(TypedDict):
    order: str


@pytest.mark.parametrize("smaller", [Whole, PlainWhole, WholeDict])
@pytest.mark.parametrize("amount", [3.333, "-5"])
def test_a_union_does_not_fall_back_to_a_member_that_drops_a_field(smaller, amount):
    arguments = one(Part | smaller)
    assert "a.amount" in refusal(arguments, {"a": {"order": "o", "amount": amount}})
    assert arguments.read(encode({"a": {"order": "o", "amount": 3}}))[1].a == Part(order="o", amount=3)


def test_a_model_that_allows_extras_keeps_them_and_a_default_stays_as_written():
    class Open(BaseModel, extra="allow"):
        type: dict = {"type": "model"}

    assert one(Open).read(b'{"a":{"more":1}}')[1].a.model_dump() == {"type": {"type": "model"}, "more": 1}


def test_a_message_keeps_its_closing_quote():
    assert "'x' or 'y'." in refusal(
        one(Annotated[str, AfterValidator(TypeAdapter(Literal["x", "y"]).validate_python)]), {"a": "z"}
    )


class Keeping(BaseModel):
    order: str

    @model_validator(mode="before")
    @classmethod
    def keep_the_input(cls, data):
        return data | {"raw": dict(data)}


def test_what_a_validator_adds_to_the_input_is_no_unknown_field():
    assert one(Keeping).read(b'{"a":{"order":"o"}}')[1].a.order == "o"
    widened = Annotated[Whole, BeforeValidator(lambda data: data | {"paid": 1})]
    assert one(widened).read(b'{"a":{"order":"o"}}')[1].a == Whole(order="o")


def test_a_union_member_that_is_used_twice_drops_no_field_beneath_a_validator():
    either = Annotated[Part | Whole, BeforeValidator(lambda data: data)]
    arguments = Arguments.from_model(create_model("Two", a=(either, ...), b=(Whole | None, None)))
    assert "a.amount" in refusal(arguments, {"a": {"order": "o", "amount": 3.333}})
