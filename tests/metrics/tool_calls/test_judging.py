import pytest

from tests.metrics.tool_calls.calling import call, tool
from weightship.metrics.tool_calls.judging import are_same_calls, are_valid

TOOLS = ["no tool", tool("add", ["a"], a="number", b="integer"), tool("now")]


def with_schema(schema):
    return [{"type": "function", "function": {"name": "f", "parameters": schema}}]


@pytest.mark.parametrize(
    ("calls", "is_valid"),
    [
        ([call("add", a=1.5), call("now")], True),
        ([call("add", a=1, b=None)], True),
        ([], False),
        ([call("sum", a=1)], False),
        ([call("add", b=1)], False),
        ([call("add", a=None)], False),
        ([call("add", a=True)], False),
        ([call("add", a=1, c=1)], False),
        ([call("now"), call("add", a="1")], False),
        ([{"name": "now", "arguments": "{}"}], False),
        ([{"name": ["now"], "arguments": {}}], False),
    ],
)
def test_a_valid_call_names_a_tool_and_fits_its_schema(calls, is_valid):
    assert are_valid(calls, TOOLS) == is_valid


@pytest.mark.parametrize(
    ("schema", "is_valid"),
    [
        (None, True),
        ({"properties": {}, "additionalProperties": True}, True),
        ({"type": "dict", "properties": {"a": {"type": "str"}}}, True),
        ({"$ref": "#"}, True),
        ({"properties": {"a": {"$ref": "#/$defs/A"}}, "$defs": {"A": {"enum": [2]}}}, False),
    ],
)
def test_odd_schemas(schema, is_valid):
    assert are_valid([call("f", a=1)], with_schema(schema)) == is_valid


def test_a_reference_to_another_document_is_not_opened(tmp_path):
    (tmp_path / "nothing.json").write_text("false")
    schema = {"$ref": (tmp_path / "nothing.json").as_uri()}
    assert are_valid([call("f", a=1)], with_schema(schema))


def test_calls_are_the_same_by_their_values():
    calls = [call("f", a=1, b=[1, 2]), call("g")]
    assert are_same_calls(calls, [call("g", c=None), call("f", b=[1.0, 2], a=1)])
    for other in ({"a": True}, {"a": "1"}, {"b": [2, 1]}, {"c": 0}):
        assert not are_same_calls(calls, [call("f", **calls[0]["arguments"] | other), call("g")])
    assert not are_same_calls(calls, [*calls, call("g")])
