"""One tool's arguments: the schema that is listed, and the reading that enforces it."""

import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

from pydantic import BaseModel, ValidationError
from pydantic_core import from_json, to_json

from .closing import close, parts
from .dialect import descend, standardize
from .looseness import looseness
from .models import has_changing_default, model_problems, reader_of, schema_of
from .parsing import MAX_BYTES, TOO_LARGE, Walk, parse
from .problems import problems
from .refusal import InvalidArguments, invalid
from .rules import Fitting, Rules, check_wellformed


class Arguments:
    """Build one with `from_model` or `from_schema`. A bad schema is a ValueError that names the cause."""

    def __init__(
        self, schema: Mapping[str, Any], model: type[BaseModel] | None, *, exact: bool, for_model: bool
    ) -> None:
        if not isinstance(schema, Mapping):
            raise ValueError(f"A schema must be a JSON object, not {type(schema).__name__}.")
        try:
            root, defs = standardize(dict(schema))
            check_wellformed({**root, "$defs": defs})
            self.schema: dict[str, Any] = close(root, defs)
            self._rules = Rules(self.schema, for_model=for_model)
        except RecursionError:
            raise ValueError("The schema is nested too deeply.") from None
        top = parts(self.schema, self._rules.defs)
        self.fields = tuple({name: None for part in top for name in part.get("properties", ())})
        self._model = model
        # A new value for the handler, from what `read` has passed.
        self.value_of: Callable[[bytes], Any] = reader_of(model) if model else from_json
        self._exact = exact

    @classmethod
    def from_model(cls, model: type[BaseModel]) -> Self:
        schema, has_decimal = schema_of(model)
        return cls(schema, model, exact=has_decimal, for_model=True)

    @classmethod
    def from_schema(cls, schema: Mapping[str, Any], *, for_model: bool = False) -> Self:
        """From JSON Schema 2020-12 or draft-07. A remote `$ref` is refused, never fetched.

        `for_model` reads it as a pydantic model means it, whose patterns are in another dialect.
        """
        return cls(schema, None, exact=False, for_model=for_model)

    def names(self) -> set[str]:
        """The names of the fields at every depth."""
        return {name for schema in descend(self.schema) for name in schema.get("properties", ())}

    def require_fields(self, option: str, names: Sequence[str]) -> None:
        for name in names:
            if name not in self.fields:
                raise ValueError(f"{option} names {name!r}, which is not an argument.")

    def may_be_list(self, path: Sequence[str]) -> bool:
        defs = self._rules.defs
        found = parts(self.schema, defs)
        for step in path:
            found = [part for at in found for part in parts(at.get("properties", {}).get(step), defs)]
        return any("array" in part.get("type", ()) for part in found)

    def change_when_read_again(self) -> bool:
        return self._model is not None and has_changing_default(self._model)

    def looseness(self) -> list[str]:
        """Findings of the form `field: what is loose`."""
        return looseness(self.schema)

    def defaults(self) -> list[str]:
        """Each field that has one, with it, in an order that every process agrees on."""
        fields = (field for schema in descend(self.schema) for field in schema.get("properties", {}).items())
        found = ((name, sub["default"]) for name, sub in fields if isinstance(sub, dict) and "default" in sub)
        return sorted(json.dumps(pair, sort_keys=True) for pair in found)

    def read(self, raw: bytes) -> tuple[bytes, Any]:
        """The canonical JSON, and the handler's value: a model instance or a dict.

        Raises InvalidArguments. What a model's validator raises unexpectedly passes through.
        """
        rules, walk = self._rules, Walk(self._exact)
        data = parse(raw, walk)
        valid = rules.valid(data)
        if walk.met_huge or (walk.met_null and not valid):
            data = Fitting(rules).fit(rules.root, data)
            valid = rules.valid(data)
        if not valid:
            raise InvalidArguments.of(problems(rules, rules.root, data))
        canonical = to_json(data)
        if len(canonical) > MAX_BYTES:  # numbers grow when written out, and this must read again
            raise invalid(TOO_LARGE)
        try:
            return canonical, data if self._model is None else self.value_of(canonical)
        except ValidationError as error:
            refusal = InvalidArguments.of(model_problems(error, data))
        raise refusal  # outside the handler, so that no traceback carries pydantic's quoted input
