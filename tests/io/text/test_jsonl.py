import json
import random

import pytest

from merlin.loader.io.text.options import MAX_COLUMNS, MAX_NESTING

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pytest.fixture
def rows(read):
    return lambda data, **options: read(data, "data.jsonl", **options).to_pylist()


def test_nested_values_survive_block_boundaries(rows, small_blocks):
    generator = random.Random(0)

    def maybe(value):
        return None if generator.random() < 0.3 else value

    def some(make):
        return maybe([maybe(make()) for _ in range(generator.randrange(4))])

    def text():
        return "w" + "".join(generator.choices("\"\\:{[,#' \né😀1", k=generator.randrange(6)))

    def event():
        return {"id": maybe(2**63 + generator.randrange(9)), 'a"\\': some(text)}

    records = [
        {"events": some(event), "grid": some(lambda: some(generator.random)), "one": maybe(event())}
        for _ in range(50)
    ]
    lines = [json.dumps(record, ensure_ascii=n % 2 == 0) for n, record in enumerate(records)]
    assert rows("\n".join(lines)) == records


def test_absent_keys_are_null(rows, small_blocks):
    data = '{"a": 1}\r\n\r\n' + "{}\n" * 30 + '  \n{"b": {"c": true}, "a": 2}'
    empty = [{"a": None, "b": None}] * 30
    assert rows(data) == [{"a": 1, "b": None}, *empty, {"a": 2, "b": {"c": True}}]


def test_strings_stay_strings(rows):
    assert rows('{"id": "12", "flag": "true", "s": ""}') == [{"id": "12", "flag": "true", "s": ""}]
    with pytest.warns(UserWarning, match="in quotes"):
        assert rows('{"a": 1}\n{"a": "2"}') == [{"a": "1"}, {"a": "2"}]


def test_options_reach_nested_and_delimited_values(rows):
    data = '{"tags": "1|2", "events": [{"id": "7"}]}'
    options = {"list_sep": {"tags": "|"}, "dtypes": {"events.id": "int64"}}
    assert rows(data, **options) == [{"tags": [1, 2], "events": [{"id": 7}]}]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"a": 2', "line 3 .* not valid JSON"),
        ('{"a": "x', "line 3 .* not valid JSON"),
        ('{"a": None}', "line 3 .* not valid JSON"),
        ('{"a": 1,}', "line 3 .* not valid JSON"),
        ('{"a":\n2}', "line 3 .* one JSON object"),
        ("null", "line 3 .* not an object"),
        ('[{"a": 1}]', "line 3 .* not an object"),
        ('{"a": [1]}', "line 3 .*changed from a single value to array"),
        ('{"a": 1, "a": 2}', "line 3 .*twice"),
        ('{"b":' + "[" * 10_000 + "]" * 10_000 + "}", "line 3 is nested deeper"),
        (json.dumps(dict.fromkeys(range(MAX_COLUMNS + 1))), "more than 20,000 columns"),
    ],
    ids=range(11),
)
def test_a_bad_line_is_named(rows, line, message):
    with pytest.raises(ValueError, match=f"data.jsonl: .*{message}"):
        rows('{"a": 1}\n\n' + line)


def test_a_shape_that_changes_between_blocks_is_named(rows, small_blocks):
    with pytest.raises(ValueError, match="'a' holds a list in one row and a single value"):
        rows('{"a": 1}\n' + "{}\n" * 40 + '{"a": [1]}')


def test_a_frame_saved_by_column_is_refused(rows):
    with pytest.raises(ValueError, match="lines=True"):
        rows('{"a":{"0":5,"1":6}}')


def test_nesting_up_to_the_limit_is_read(rows):
    line = '{"a":' + "[" * (MAX_NESTING - 1) + "1" + "]" * (MAX_NESTING - 1) + "}"
    assert rows(line) == [json.loads(line)]


def test_otto_gives_what_json_gives(rows, shared_data):
    data = (shared_data / "otto/train.jsonl").read_text()
    assert rows(data) == [json.loads(line) for line in data.splitlines()]
