import json
import random

import pytest

from merlin.loader.arrow.fields import MAX_COLUMNS, MAX_NESTING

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
    with pytest.raises(ValueError, match="in quotes"):
        rows('{"a": 1}\n{"a": "2"}')
    assert rows('{"a": "NA", "version": "1.10"}') == [{"a": "NA", "version": "1.10"}]


def test_a_carriage_return_is_white_space(rows):
    assert rows('{"a":\r1}\n{"a": 2\r}\n') == rows('{"a": 1}\r{"a": 2}\r') == [{"a": 1}, {"a": 2}]
    with pytest.raises(ValueError, match="line 2 "):
        rows('{"a": "x"}\n{"a": "x\ry"}\n')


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
        ('{"a": [1]}', "line 3, column 'a' holds a list, but before that a single value"),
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
    with pytest.raises(ValueError, match="line 42, column 'a' holds a list, but before that a"):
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


@pytest.mark.parametrize("gap", [0, 40])
def test_keys_that_change_shape_are_kept_as_their_text(rows, small_blocks, gap):
    values = [[], {"a": ['x"\\', 1.5, None]}, "third", 3, None, [[True]]]
    lines = [json.dumps({"place": value, "more": [{"é": value}]}) for value in values]
    data = ("\n" + "{}\n" * gap).join(lines)
    found = rows(data, dtypes={"place": str, "more.é": str})[:: gap + 1]
    texts = [value if isinstance(value, str | None) else json.dumps(value) for value in values]
    assert found == [{"place": text, "more": [{"é": text}]} for text in texts]


def test_list_sep_reads_a_key_that_is_sometimes_a_list(rows):
    data = '{"tags": ["a", "b"]}\n{"tags": "c|d"}'
    assert rows(data, list_sep={"tags": "|"}) == [{"tags": ["a", "b"]}, {"tags": ["c", "d"]}]


@pytest.mark.parametrize(
    "value",
    ["01", "1.", ".5", "+1", "1e", "-", "1e5x", "nul", "-NaN", "True", "[1 2]", "[1}", r'"\udc00"'],
)
def test_what_is_not_json_is_refused(rows, value):
    with pytest.raises(ValueError, match=r"data\.jsonl: .*line [12]"):
        rows(f'{{"b": 1}}\n{{"a": {value}}}')
