"""The closed-object rule: an object that declares its fields refuses all others.

Several schemas can describe one object (allOf, a union beside shared fields, if/then). Closing each by
itself would refuse the fields of the others, so each is closed knowing the parts that stand beside it.
"""

from typing import Any

from .dialect import ANNOTATIONS, DEFS, Schema, children, free_name, rebuild

Parts = list[dict[str, Any]]

IN_PLACE = frozenset({"allOf", "anyOf", "oneOf", "if", "then", "else", "dependentSchemas"})
# These ask a question about a value. Closing them would change the answer.
_QUESTIONS = frozenset({"if", "not", "contains", "propertyNames"})
_RIVALS = {"anyOf": ("anyOf",), "oneOf": ("oneOf",), "then": ("then", "else"), "else": ("then", "else")}
_SHAPING = {"properties", "patternProperties", "additionalProperties", "unevaluatedProperties", "required"}
_SHAPING |= {"items", "prefixItems"}
_MAX_DEFINITIONS = 5000
_MAX_PARTS = 5000


def parts(schema: Schema, defs: dict[str, Schema], seen: tuple[str, ...] = ()) -> Parts:
    """The schema, and every other that may apply to the very same value."""
    if not isinstance(schema, dict):
        return []
    found = [schema]
    if ref := schema.get("$ref"):
        if ref in seen:
            raise ValueError(f"The $ref {ref!r} leads back to itself without passing a field or an item.")
        found += parts(defs[ref.removeprefix(DEFS)], defs, (*seen, ref))
    for sub, keyword, _ in children(schema):
        if keyword in IN_PLACE:
            found += parts(sub, defs, seen)
        elif keyword == "not":
            parts(sub, defs, seen)  # declares nothing, but a loop can pass through it
    if len(found) > _MAX_PARTS:
        raise ValueError(f"The schema describes one value in more than {_MAX_PARTS} parts.")
    return found


def close(root: dict[str, Any], defs: dict[str, Schema]) -> dict[str, Any]:
    """The whole closed document, from a standardized root and its definitions."""
    parts(root, defs)  # refuses a loop of references before the next line follows it
    while "$ref" in root and root.keys() <= ANNOTATIONS | {"$ref"}:
        target = defs[root.pop("$ref").removeprefix(DEFS)]
        if target is False:
            raise ValueError("The schema accepts no arguments at all: its $ref points at false.")
        root = root if target is True else target | root
    kinds = root.get("type", "object")
    if "object" not in ([kinds] if isinstance(kinds, str) else kinds):
        raise ValueError(f"Arguments are a JSON object, but the schema's type is {kinds!r}.")
    root = {**root, "type": "object", "properties": root.get("properties", {})}
    closer = _Closer(defs)
    document: dict[str, Any] = closer.close(root, [])
    return {**document, "$defs": closer.defs} if closer.defs else document


class _Closer:
    def __init__(self, source: dict[str, Schema]) -> None:
        self.defs: dict[str, Schema] = {}
        self._source = source
        self._variants: dict[tuple[str, frozenset[int] | None], str] = {}

    def close(self, schema: Schema, beside: Parts | None) -> Schema:
        """`beside` is None inside a question, where nothing is closed."""
        if not isinstance(schema, dict):
            return schema
        own = parts(schema, self._source)

        def close_below(sub: Schema, keyword: str, key: Any) -> Schema:
            if isinstance(sub, dict) and not ("$ref" in sub or "properties" in sub or children(sub)):
                return sub
            return self.close(sub, self._beside(schema, beside, keyword, key))

        closed = rebuild(schema, close_below)
        if "$ref" in schema:
            closed["$ref"] = self._variant(schema["$ref"], self._beside(schema, beside, "$ref", None))
        if beside is not None and "properties" in schema and "additionalProperties" not in schema:
            _refuse_unknown(closed, own + beside)
        return closed

    def _beside(self, schema: dict[str, Any], outer: Parts | None, keyword: str, key: Any) -> Parts | None:
        """The other parts that describe the same value as one subschema of `schema`."""
        if outer is None or keyword in _QUESTIONS:
            return None
        if keyword == "$ref" or keyword in IN_PLACE:
            others = [
                sub
                for sub, word, at in children(schema)
                if word in IN_PLACE and (word, at) != (keyword, key) and word not in _RIVALS.get(keyword, ())
            ]
            if "$ref" in schema and keyword != "$ref":
                others.append(self._source[schema["$ref"].removeprefix(DEFS)])
            return [*outer, schema, *self._parts(others)]
        composed = "$ref" in schema or schema.keys() & IN_PLACE
        together = outer + (parts(schema, self._source)[1:] if composed else [])
        if key is None:
            return self._parts([part.get(keyword) for part in together])
        if keyword == "prefixItems":
            return self._parts([sub for part in together for sub in part.get(keyword, [])[key : key + 1]])
        return self._parts([part.get(keyword, {}).get(key) for part in together])

    def _parts(self, schemas: list[Schema]) -> Parts:
        return [part for schema in schemas for part in parts(schema, self._source)]

    def _variant(self, ref: str, beside: Parts | None) -> str:
        """A definition is closed once for each company that it is used in."""
        if beside is not None:
            beside = list({id(part): part for part in beside if part.keys() & _SHAPING}.values())
        key = (ref, None if beside is None else frozenset(map(id, beside)))
        if key not in self._variants:
            if len(self.defs) >= _MAX_DEFINITIONS:
                raise ValueError(f"The schema needs more than {_MAX_DEFINITIONS} definitions.")
            source = ref.removeprefix(DEFS)
            name = self._variants[key] = free_name(source, self.defs)
            self.defs[name] = True
            self.defs[name] = self.close(self._source[source], beside)
        return DEFS + self._variants[key]


def _refuse_unknown(schema: dict[str, Any], together: Parts) -> None:
    for part in together:
        if part.get("additionalProperties", False) is not False or "unevaluatedProperties" in part:
            return  # the author has said what becomes of other fields
    for part in together:
        for name in (*part.get("properties", ()), *part.get("required", ())):
            schema["properties"].setdefault(name, {})
        for pattern in part.get("patternProperties", ()):
            schema.setdefault("patternProperties", {}).setdefault(pattern, {})
    schema["additionalProperties"] = False
