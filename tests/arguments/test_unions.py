"""Recursive unions are read as pydantic reads them, without trying every path."""

import enum
import json
import random
from dataclasses import dataclass
from datetime import date
from types import SimpleNamespace
from typing import Annotated, Literal, TypedDict

import pytest
from pydantic import AfterValidator, AliasChoices, BaseModel, Field, model_validator

from tests.arguments.refusals import encode, refusal
from toolbus_executor.arguments import Arguments
from toolbus_executor.projection import Projection

READ = []


class Op(enum.StrEnum):
    OR = "or"


class Equals(BaseModel):
    op: Literal["eq", "is"]
    on: Annotated[date, AfterValidator(lambda day: READ.append(day) or day)]


class And(BaseModel):
    op: Literal["and"] = "and"
    of: list[Filter]

    @model_validator(mode="after")
    def seen(self):
        return self


class Or(BaseModel):
    kind: Op = Field(Op.OR, alias="op")
    of: list[Filter] = Field(validation_alias=AliasChoices("of", "any"))

    @model_validator(mode="before")
    @classmethod
    def tidied(cls, data):
        return data


@dataclass
class Named:
    name: str
    of: list[Filter]


class Weighed(TypedDict):
    weight: int
    of: list[Filter]


Filter = And | Or | Named | Weighed | Equals | str


class Search(BaseModel):
    where: Filter


SEARCH = Arguments.from_model(Search)
LEAF = {"op": "eq", "on": "2027-01-04"}
BRANCHES = [{"op": "and"}, {"op": "or"}, {"name": "n"}, {"weight": 1}]


def nested(branches, leaf):
    for branch in branches:
        leaf = branch | {"of": [leaf]}
    return {"where": leaf}


@pytest.mark.parametrize("branch", BRANCHES, ids=str)
def test_a_deep_leaf_is_read_once(branch):
    READ.clear()
    SEARCH.read(encode(nested([branch] * 14, LEAF)))
    assert [date(2027, 1, 4)] == READ


def test_a_deep_mistake_is_named():
    said = refusal(SEARCH, nested(BRANCHES[:2] * 7, LEAF | {"on": "01/02/2027"}))
    assert said.startswith('Invalid arguments: "where.of[0]')
    assert 'of[0].on": Input should be a valid date' in said


def test_objects_that_fit_several_members_are_read_only_so_often():
    assert type(SEARCH.read(encode(nested([{}] * 3, LEAF)))[1].where) is And
    assert "fit too many types" in refusal(SEARCH, nested([{}] * 14, LEAF))


def test_the_largest_plain_document_is_within_the_limit():
    document = nested(BRANCHES * 3, {"op": "and", "of": [""] * 80_000})
    assert SEARCH.read(json.dumps(document, separators=(",", ":")).encode())[1]


def test_the_value_is_the_one_that_pydantic_gives():
    chance = random.Random(0)

    def tree(depth):
        if not depth or chance.random() < 0.2:
            return chance.choice([LEAF, LEAF | {"op": "is"}, "text"])
        return chance.choice(BRANCHES) | {"of": [tree(depth - 1) for _ in range(chance.randrange(3))]}

    for _ in range(100):
        raw = encode({"where": tree(3)})
        assert SEARCH.read(raw)[1] == Search.model_validate_json(raw)


def test_a_long_list_that_fails_is_named_by_its_first_items():
    fields = {"kind": {"enum": ["a", "b"]}, "n": {"type": "integer"}}
    arguments = Arguments.from_schema({"properties": {"x": {"items": {"properties": fields}}}})
    good, bad = {"kind": "a", "n": None}, {"kind": "z", "n": None}

    assert arguments.read(encode({"x": [good] * 100}))[1] == {"x": [{"kind": "a"}] * 100}
    said = refusal(arguments, {"x": [good] * 40 + [bad] * 100})
    assert '"x[40].kind"' in said and '.n"' not in said


class Every(BaseModel):
    op: Literal["all"]
    of: list[Every | Some | Equals]


class Some(BaseModel):
    op: Literal["any"]
    of: list[Every | Some | Equals]


def test_a_result_of_nested_dicts_is_read_once_and_loses_its_undeclared_fields():
    READ.clear()
    given = nested([{"op": "all", "private": 1}, {"op": "any"}] * 6, LEAF)["where"]
    shown = json.loads(Projection(Every | Some | Equals).json(given))

    assert shown == nested([{"op": "all"}, {"op": "any"}] * 6, LEAF)["where"]
    assert len(READ) == 1


class Mode(enum.IntFlag):
    READ, WRITE = 1, 2


class Folder(BaseModel):
    mode: Mode
    of: list[Folder | Link]


class Link(BaseModel):
    to: Folder | Link | None = None


def test_a_results_enum_may_take_more_than_its_members():
    folder = {"mode": 3, "of": []}
    assert json.loads(Projection(Folder | Link).json(folder)) == folder


class Word(enum.Enum):
    ALL = "all"


class Plain(BaseModel):
    field: Annotated[str, AfterValidator(lambda text: READ.append(text) or text)]


class Group(BaseModel):
    op: Word
    of: list[Group | Negated | Plain]


class Negated(BaseModel):
    op: Literal["not"]
    of: list[Group | Negated | Plain]


@pytest.mark.parametrize("kind", [dict, SimpleNamespace])
def test_a_result_is_read_once_with_enum_tags_an_untagged_leaf_or_objects(kind):
    READ.clear()
    given, shown = kind(field="x"), {"field": "x"}
    for op in ["all", "not"] * 6:
        given, shown = kind(op=op, of=[given]), {"op": op, "of": [shown]}

    assert json.loads(Projection(Group | Negated | Plain).json(given)) == shown
    assert READ == ["x"]


class Shouted(BaseModel):
    op: Literal["all"]
    of: list[Shouted | Negated] = []

    def __init__(self, op, **rest):
        super().__init__(op=op.lower(), **rest)


def test_a_results_class_may_mend_its_own_tag():
    assert json.loads(Projection(Shouted | Negated).json({"op": "ALL"})) == {"op": "all", "of": []}
