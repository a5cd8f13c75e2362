"""Hypothesis strategies for request bodies, made from a server's own OpenAPI schema.

No string here can name something that a server would fetch: generated text has no colon and no
slash, and the only URL is a data: one.
"""

import json
import re

from hypothesis import strategies as st

PIXEL = "data:image/gif;base64,R0lGODlhAQABAAAAACH5BAEKAAEALAAAAAABAAEAAAICTAEAOw=="
_FETCHABLE = re.compile(r"(https?|file|ftp|s3)\s*:|:\\?/", re.IGNORECASE)
_DEEPEST = 7

WORDS = ["", " ", "a", "Hi there", "\n", "\0", "\x04", "é😀", "<|im_end|>", "{}", "[", "0", "tiny"]
TEXT = st.sampled_from([*WORDS, "user", "assistant", "a" * 3000]) | st.text(
    st.characters(exclude_characters=":/\\"), max_size=6
)
# Nothing from a few hundred to a few thousand: as `n`, such a number is valid and slow.
INTEGERS = st.integers(0, 5) | st.sampled_from([-1, -2, 21, 81, 49152, 2**31, 2**63, -(2**64)])
NUMBERS = st.floats(0, 1) | st.sampled_from([-1000, -1, 2, 1e-30, 5e-324, 1e39]) | st.floats()
ANY = st.recursive(
    st.none() | st.booleans() | INTEGERS | NUMBERS | TEXT,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(TEXT, inner, max_size=2),
    max_leaves=4,
)
SCHEMAS = st.recursive(
    st.sampled_from([{}, {"$ref": "#"}, {"type": "integer", "multipleOf": 3}, {"type": "null"}])
    | st.builds(lambda value: {"const": value}, ANY)
    | st.builds(lambda text: {"type": "string", "pattern": text}, TEXT),
    lambda inner: (
        st.builds(lambda items: {"anyOf": items}, st.lists(inner, max_size=2))
        | st.builds(lambda item: {"type": "array", "items": item, "minItems": 1}, inner)
        | st.builds(lambda a: {"type": "object", "properties": {"a": a}, "required": ["a"]}, inner)
    ),
    max_leaves=3,
)
_SYMBOLS = st.sampled_from(["root", "b", "b*", "|", '"a"', '""', "[a-c]+", '"\\u0004"', "b{2}"])
_BODIES = st.lists(_SYMBOLS, min_size=1, max_size=3).map(" ".join)
GRAMMARS = st.builds("root ::= {}\nb ::= {}".format, _BODIES, _BODIES)
CONSTRAINTS = st.one_of(
    st.fixed_dictionaries({name: values})
    for name, values in dict(
        choice=st.lists(TEXT, max_size=3), regex=TEXT, grammar=GRAMMARS, json=SCHEMAS
    ).items()
)
# Where the schema says only "string" or "object", these reach past the first check.
BY_NAME = {
    **dict.fromkeys(("schema", "parameters", "input_schema"), SCHEMAS),
    **dict.fromkeys(("url", "image_url"), st.just(PIXEL)),
    "structured_outputs": CONSTRAINTS,
    "logit_bias": st.dictionaries(INTEGERS.map(str), NUMBERS, max_size=2),
    "arguments": ANY.map(json.dumps),
}


class Bodies:
    """Builds the bodies of one server's routes."""

    def __init__(self, openapi):
        self._paths = openapi["paths"]
        self._components = openapi["components"]["schemas"]

    def of(self, route, valid):
        """`valid` with a few fields set. Setting them all would never pass validation."""
        schema = self._paths[route]["post"]["requestBody"]["content"]["application/json"]["schema"]

        @st.composite
        def bodies(draw):
            chosen = schema
            while "properties" not in (chosen := self._resolved(chosen)):
                chosen = draw(st.sampled_from(chosen.get("anyOf") or chosen["oneOf"]))
            body = valid | self._object(draw, chosen, 0, given=valid, most=4)
            assert not _FETCHABLE.search(json.dumps(body))
            return body

        return bodies()

    def _resolved(self, schema):
        return self._components[schema["$ref"].rpartition("/")[2]] if "$ref" in schema else schema

    def _object(self, draw, schema, depth, given=(), most=2):
        fields = schema["properties"]
        names = [name for name in schema.get("required", ()) if name not in given]
        if fields and depth < _DEEPEST:
            names += draw(
                st.lists(st.sampled_from(list(fields)), min_size=most // 4, max_size=most)
            )
        values = {}
        for name in dict.fromkeys(names):
            if name in BY_NAME and draw(st.integers(0, 3)) < 3:
                values[name] = draw(BY_NAME[name])
            else:
                values[name] = self._value(draw, fields.get(name, {}), depth + 1)
        return values

    def _value(self, draw, schema, depth):
        # Now and then a value ignores its schema, as a client's may.
        if not isinstance(schema, dict) or depth > 2 * _DEEPEST or draw(st.integers(0, 24)) == 13:
            return draw(ANY)
        schema = self._resolved(schema)
        if "const" in schema or "enum" in schema:
            return draw(st.sampled_from(schema.get("enum") or [schema["const"]]))
        if options := schema.get("anyOf") or schema.get("oneOf"):
            return self._value(draw, draw(st.sampled_from(options)), depth)
        if "properties" in schema:
            return self._object(draw, schema, depth)
        count = st.sampled_from([1, 2, 0] if depth < _DEEPEST else [0])
        match schema.get("type"):
            case "array":
                items = schema.get("prefixItems") or [schema.get("items", {})] * draw(count)
                return [self._value(draw, item, depth + 1) for item in items]
            case "object":
                item = schema.get("additionalProperties", {})
                return {draw(TEXT): self._value(draw, item, depth + 1) for _ in range(draw(count))}
            case kind:
                plain = dict(string=TEXT, integer=INTEGERS, number=NUMBERS, null=st.none())
                return draw(st.booleans() if kind == "boolean" else plain.get(kind, ANY))


def assert_no_server_error(http, route, body):
    reply = http.post(route, content=json.dumps(body), headers={"content-type": "application/json"})
    assert reply.status_code < 500, reply.text
    # A stream has sent its 200 before it fails.
    assert not re.search(r'"code": ?5\d\d|InternalServerError|"internal_error"', reply.text)
    return reply
