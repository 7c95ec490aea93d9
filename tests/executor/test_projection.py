"""What a return type lets out, and what it keeps back."""

import json
import sqlite3
import threading
from collections import deque
from collections.abc import Iterable
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path
from types import SimpleNamespace
from typing import Annotated, NamedTuple, TypedDict, TypeVar
from uuid import UUID, uuid4

import pytest
from pydantic import (
    AfterValidator,
    Base64Bytes,
    BaseModel,
    Field,
    PlainSerializer,
    RootModel,
    SerializeAsAny,
    ValidationError,
    WrapSerializer,
    computed_field,
    create_model,
    field_serializer,
    model_serializer,
    model_validator,
)
from pydantic.alias_generators import to_camel

from tests.executor.shop import Args
from toolbus import SettingsError, Toolbox
from toolbus.testing import Harness
from toolbus_executor.projection import Projection

READ, WRITE = {"effect": "read", "roles": []}, {"effect": "write", "roles": []}


class Public(BaseModel):
    name: str
    full_name: str = Field("", serialization_alias="fullName")


class Private(Public):
    password: str


@dataclass
class Row:
    name: str
    password: str


@pytest.mark.parametrize(
    "value", [Private(name="a", password="p"), Row("a", "p"), {"name": "a", "password": "p"}]
)
async def test_the_return_type_is_a_projection(harness, value):
    tools = Toolbox()

    @tools.tool(**READ)
    async def look(ctx, args: Args) -> dict[str, list[Public]]:
        return {"rows": [value]}

    assert (await (await harness(tools)).run().call("look")).value == {
        "rows": [{"name": "a", "fullName": ""}]
    }


class Open(BaseModel, extra="allow"):
    name: str


class Holder(BaseModel):
    row: Open


@dataclass(frozen=True)
class Boxed:
    row: Open


class Pair(NamedTuple):
    row: Open


@pytest.mark.parametrize(
    ("declared", "wrap"),
    [
        (Open, lambda row: row),
        (Holder, lambda row: Holder(row=row)),
        (Boxed, Boxed),
        (Pair, Pair),
        (dict[str, Open | None], lambda row: {"row": row}),
        (deque[Open], lambda row: deque([row])),
        (Iterable[Open], lambda row: iter([row])),
    ],
)
def test_a_model_that_allows_extras_is_projected_too_and_left_as_it_was(declared, wrap):
    row = Open(name="a", password="p")
    data = Projection(declared).json(wrap(row))
    assert b'{"name":"a"}' in data and b"password" not in data
    assert row.password == "p"


class Owner(TypedDict):
    name: str


class Card(BaseModel, extra="allow"):
    owner: Owner

    @computed_field
    def last(self) -> str:
        return self.number[-2:]


def test_extras_stay_behind_at_every_depth_and_a_computed_field_may_read_them():
    card = Card(owner={"name": "a", "password": "p"}, number="4242")
    assert Projection(Card).json(card) == b'{"owner":{"name":"a"},"last":"42"}'


class Status(BaseModel, alias_generator=to_camel):
    refunded_cents: int = 0


@pytest.mark.parametrize(
    "row", [{"refunded_cents": 5}, {"refundedCents": 5}, SimpleNamespace(refunded_cents=5)]
)
def test_a_row_may_name_a_field_by_its_name_or_its_alias(row):
    assert Projection(Status).json(row) == b'{"refundedCents":5}'


def test_a_validation_alias_is_the_only_source_of_its_field():
    public = create_model("Public", email=(str | None, Field(None, validation_alias="public_email")))
    assert Projection(public).json({"email": "private"}) == b'{"email":null}'


class Masked(BaseModel, revalidate_instances="always"):
    number: str

    @model_validator(mode="after")
    def mask(self):
        self.number = self.number[-2:]
        return self


def test_a_model_that_asks_for_it_is_validated_again():
    card = Masked(number="")
    card.number = "4242"
    assert Projection(Masked).json(card) == b'{"number":"42"}'


class Quote(BaseModel):
    cents: int
    also: list[Quote] = []

    @model_validator(mode="after")
    def less_the_fee(self):
        self.cents -= 100
        return self


def test_a_models_validator_sees_a_result_once_and_an_annotations_validator_still_runs():
    once = {"cents": 900, "also": []}
    assert json.loads(Projection(Quote).json(Quote(cents=1000))) == once
    assert json.loads(Projection(list[Quote | None]).json([Quote(cents=1000), {"cents": 1000}])) == [
        once,
        once,
    ]
    masked = Annotated[Open, AfterValidator(lambda _: Open(name="hidden"))]
    assert Projection(masked).json(Open(name="a")) == b'{"name":"hidden"}'


async def test_the_log_names_a_field_that_cannot_be_written(harness, caplog):
    class Total(BaseModel):
        total: int = "private"

    async def total(ctx, args: Args) -> Total:
        return Total()

    tools = Toolbox()
    tools.tool(**READ)(total)
    assert (await (await harness(tools)).run().call("total")).code == "TOOL_FAILED"
    assert "in the field total" in caplog.text and "private" not in caplog.text


def test_a_bounded_type_variable_shows_only_its_bound():
    class Shown(BaseModel):
        name: str

    class Whole(Shown):
        iban: str

    assert Projection(list[TypeVar("T", bound=Shown)]).json([Whole(name="x", iban="y")]) == b'[{"name":"x"}]'
    assert Projection(TypeVar("P", bound=Path)).json(Path("x")) == b'"x"'


async def test_a_return_type_that_names_nothing_stops_the_start():
    class Page(BaseModel):
        rows: list[Missing]  # noqa: F821

    tools = Toolbox()

    @tools.tool(**WRITE)
    async def pay(ctx, args: Args) -> Page: ...

    with pytest.raises(SettingsError, match=r"return type of pay .* 'Missing' is not defined"):
        async with Harness(tools):
            pass


@pytest.mark.parametrize(
    "open_up", [lambda bound: TypeVar("T", bound=bound), lambda each: SerializeAsAny[each]]
)
def test_a_mask_holds_where_a_subclass_could_stand(open_up):
    masked = Annotated[str, PlainSerializer(lambda text: text[-2:])]
    assert Projection(open_up(list[masked])).json(["4242"]) == b'["42"]'


def test_a_model_that_asks_to_show_its_subclasses_does_not():
    class Shown(BaseModel, polymorphic_serialization=True):
        name: str

    whole = create_model("Whole", __base__=Shown, iban=str)
    assert Projection(Shown).json(whole(name="x", iban="y")) == b'{"name":"x"}'


def test_a_serializer_may_wrap_pydantics_own():
    class Money(BaseModel):
        cents: Annotated[int, WrapSerializer(lambda value, write: write(value) + 1)]
        unit: str

        @field_serializer("unit", mode="wrap")
        def upper(self, value, write):
            return write(value).upper()

        @model_serializer(mode="wrap")
        def tagged(self, write):
            return write(self) | {"kind": "money"}

    assert Projection(Money).json({"cents": 1, "unit": "eur"}) == b'{"cents":2,"unit":"EUR","kind":"money"}'


def test_a_row_without_attributes_does_not_become_a_models_defaults():
    with closing(sqlite3.connect(":memory:")) as database:
        database.row_factory = sqlite3.Row
        row = database.execute("select 5 as refunded_cents").fetchone()

    with pytest.raises(ValidationError, match="none of the fields"):
        Projection(Status).json(row)
    assert Projection(list[Status]).json([dict(row), {}]) == b'[{"refundedCents":5},{"refundedCents":0}]'


class Lazy:
    """As an ORM's row after a commit: it reads a column when asked."""

    name = property(lambda self: threading.current_thread().name)


def test_a_row_inside_a_dataclass_is_read_by_its_attributes():
    page = Boxed(Lazy())
    assert Projection(Boxed).json(page) == b'{"row":{"name":"MainThread"}}'
    assert isinstance(page.row, Lazy)


def test_a_dataclass_that_computes_is_not_made_again():
    @dataclass
    class Net:
        cents: int
        fee: int = field(init=False, default=0)

        def __post_init__(self):
            self.cents, self.fee = self.cents - 1, 1

    assert Projection(Net).json(Net(10)) == b'{"cents":9,"fee":1}'


async def test_a_plain_handlers_row_is_read_in_its_thread(harness):
    tools, threads = Toolbox(), []

    @tools.tool(**READ)
    def look(ctx, args: Args) -> Open:
        threads.append(threading.current_thread().name)
        return Lazy()

    assert [(await (await harness(tools)).run().call("look")).value["name"]] == threads


@dataclass(frozen=True, slots=True)
class Tree:
    row: Open = None
    note: str = None
    cents: Annotated[int, AfterValidator(lambda cents: cents - 100)] = 1000
    data: Base64Bytes = b"hi"
    below: list[Tree] = field(default_factory=list)


def test_a_dataclass_gets_its_validators_once_and_may_hold_none():
    leaf = {"row": {"name": "MainThread"}, "note": None, "cents": 900, "data": "aGk=", "below": []}
    written = Projection(Tree | Boxed).json(Tree(below=[Tree(Lazy())]))
    assert json.loads(written) == leaf | {"row": None, "below": [leaf]}


@dataclass
class Sent:
    status: str = "sent"
    ref: UUID = field(default_factory=uuid4)


class Lines(BaseModel):
    lines: list[str] = []


class Maybe(TypedDict, total=False):
    status: str


class Linked(BaseModel):
    id: int | None = None
    url: str = ""

    @model_validator(mode="after")
    def link(self):
        self.url = f"/{self.id}"
        return self


@dataclass
class Failure:
    error: str


@dataclass
class Attempt:
    id: Annotated[str, Field(validation_alias="Id")] = ""
    failure: Failure | None = None


@pytest.mark.parametrize("declared", [Sent, Lines, Maybe, Lines | None, Linked, RootModel[Lines], Attempt])
def test_what_fits_only_by_defaults_proves_nothing(declared):
    with pytest.raises(ValueError, match="none of the fields"):
        Projection(declared).json({"error": "not found"}, as_proof=True)


@pytest.mark.parametrize(
    ("declared", "value", "part"),
    [
        (Sent, Sent(), b'"sent"'),
        (Sent, {"status": "sent"}, b'"sent"'),
        (Lines, Lines(), b"[]"),
        (Linked, {"id": 7}, b'"/7"'),
        (Attempt, {"Id": "7"}, b'"7"'),
        (Lines, {"lines": map(str, [1])}, b'["1"]'),
        (Maybe, {"status": "sent"}, b'"sent"'),
    ],
)
def test_an_instance_or_one_field_is_proof(declared, value, part):
    assert part in Projection(declared).json(value, as_proof=True)
