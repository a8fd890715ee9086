import json
import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

from tests.dataset.reading import write

COMMAND = [sys.executable, "-m", "merlin.loader"]


@pytest.mark.parametrize(
    ("content", "flags", "row"),
    [
        (b"a;b,c\n1;x,y\n", ["--sep", ";"], {"a": 1, "b,c": "x,y"}),
        (b"a\tb,c\n1\tx,y\n", ["--sep", r"\t"], {"a": 1, "b,c": "x,y"}),
        (b"1,2\n", ["--names", 'a,"b,c"'], {"a": 1, "b,c": 2}),
        (b"1,2\n", ["--no-header"], {"column_0": 1, "column_1": 2}),
        (b"1,2\n3,4\n", ["--header"], {"1": 3, "2": 4}),
        (b"x,y\na,b\n1,2\n", ["--skip-rows", "1"], {"a": 1, "b": 2}),
        (b'a,b\n"x,2\n', ["--quote", ""], {"a": '"x', "b": 2}),
        (b'a,b\n"x\\"y",2\n', ["--escape", "\\"], {"a": 'x"y', "b": 2}),
        ("a,b\n李,2\n".encode("gbk"), ["--encoding", "gbk"], {"a": "李", "b": 2}),
        (b"a\tb\n1,234\t2\n", ["--decimal", ","], {"a": 1.234, "b": 2}),
        (
            b'a,b\n"1,2",x=y\n',
            ["--list-sep", "a=,", "--list-sep", "b=="],
            {"a": [1, 2], "b": ["x", "y"]},
        ),
        (b"a,b\n007,2\n", ["--dtypes", "a=int8,b=str"], {"a": 7, "b": "2"}),
        (b"a,b\n1,2\n", ["--columns", "b"], {"b": 2}),
        (b'{"a": 1}\n', ["--engine", "jsonl"], {"a": 1}),
    ],
)
def test_every_text_option_is_a_flag(run, content, flags, row):
    Path("in.csv").write_bytes(content)
    result = run("inspect", "in.csv", "--json", "--cache-dir", "kept", *flags)
    assert json.loads(result.out)["first_rows"] == [row]
    assert Path("kept/text").is_dir()


def test_remedies_are_given_as_flags(run):
    Path("sep=1.csv").write_text("1,2\n3,4\n")
    error = run("inspect", "sep=1.csv", status=1).err
    assert all(text in error for text in ("sep=1.csv", "--names A,B", "--no-header", "--header "))
    Path("title.csv").write_text("Sales\na,b\n1,2\n3,4\n")
    error = run("inspect", "title.csv", status=1).err
    assert re.fullmatch(r"merlin-loader: error: .* --skip-rows 1 .*\n", error)


@pytest.mark.parametrize(
    ("words", "status", "cause"),
    [
        ([], 2, "COMMAND"),
        (["inspect", "in.parquet", "--js"], 2, "--js"),
        (["inspect", "in.parquet", "--dtypes", "id"], 2, "COLUMN=VALUE"),
        (["convert", "in.parquet"], 2, "DST"),
        (["inspect", "absent"], 1, "no file or folder at absent"),
        (["inspect", "cut.parquet"], 1, "cut.parquet is not a whole Parquet file"),
        (["inspect", "in.parquet", "--columns", "di"], 1, "'di'"),
        (["inspect", "in.parquet", "--sep", ","], 1, "--sep is for CSV"),
        (["bench", "in.parquet", "--batch-size", "0"], 1, "at least 1"),
        (["bench", "in.parquet", "--seconds", "nan"], 1, "--seconds"),
        (["bench", "empty.parquet"], 1, "no rows"),
    ],
)
def test_an_error_is_one_line(run, words, status, cause):
    Path("cut.parquet").write_bytes(write(Path("in.parquet"), {"id": [1]}).read_bytes()[:-9])
    write(Path("empty.parquet"), {"id": np.arange(0)})
    assert cause in run(*words, status=status).err


@pytest.mark.parametrize("flags", [[], ["--shuffle"]])
def test_bench_counts_what_it_took(run, flags):
    write(Path("in.parquet"), {"id": [1, None] * 50})
    result = run("bench", "in.parquet", "--batch-size", 25, "--seconds", 1e-9, *flags)
    order = "shuffled" if flags else "in order"
    assert re.search(rf"25 rows \(0.25 epochs\) of 1 column in .* s, {order}", result.out)
    assert all(word in result.out for word in ("rows/s", "opening", "waiting", "reading", "mixing"))
    assert result.err == ""


@pytest.mark.heavy
def test_a_closed_pipe_is_quiet(tmp_path):
    path = write(tmp_path / "in.parquet", {"id": [1]})
    reading, writing = os.pipe()
    os.close(reading)
    ended = subprocess.run([*COMMAND, "inspect", path], stdout=writing, stderr=subprocess.PIPE)
    os.close(writing)
    assert (ended.returncode, ended.stderr) == (141, b"")


@pytest.mark.heavy
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupted_conversion_is_quiet_and_leaves_nothing(tmp_path, number):
    path = write(tmp_path / "in.parquet", {"id": np.zeros(2**20, np.int64)})
    paths = [path, *(path.with_stem(str(copy)) for copy in range(499))]
    for copy in paths[1:]:
        copy.hardlink_to(path)
    words = ["convert", *paths, tmp_path / "out", "--shuffle"]
    with subprocess.Popen(
        [*COMMAND, *words],
        stderr=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # Jobs may ignore it.
    ) as process:
        while process.poll() is None and not any(tmp_path.glob(".out*/*/rows-*")):
            time.sleep(0.02)
        process.send_signal(number)
        assert (process.stderr.read(), process.wait()) == (b"", 128 + number)
    assert set(tmp_path.iterdir()) == set(paths)
