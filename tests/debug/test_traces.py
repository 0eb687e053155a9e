"""Writing and reading layer traces."""

import contextlib
import io
import json
import tracemalloc

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from launching import run
from lbsummary.debug import TraceError, _traces, debug_tensor, read_trace

ARM_NN = (
    'Info: ArmNN v33\n{ "layerGuid": 7, "layerName": "a\\new "é"", "outputSlot": 1, "shape": [2, 3], '
    '"min": -inf, "max": 1e+06, "data": [[nan, -nan, inf], [-inf, 1e+06, 2]] }\n\n{"level": "info"}\n'
    '[1,0]<stdout>:{ "layerGuid": 8, "layerName": "nan, inf", "outputSlot": 0, "shape": [1], '
    '"min": 3, "max": 3, "data": [3] }\n'
)
GOOD = '{"layerGuid": 0, "layerName": "x", "outputSlot": 0, "shape": [2], "min": 1, "max": 2, "data": [1, 2]}\n'
TYPES = ["?", "u1", "i1", "i2", "i4", "i8", "u8", "f2", "f4", "f8", ">f4"]


def strictly(line):
    return json.loads(line, parse_constant=pytest.fail)


def test_the_line(capsys):
    value = np.float32([[0.5, np.inf], [-np.inf, -0.0]])
    assert debug_tensor(value, 'a"\n', guid=2**64 - 1, slot=2) is value
    assert capsys.readouterr().out == (
        '{"layerGuid": 18446744073709551615, "layerName": "a\\"\\n", "outputSlot": 2, "shape": [2, 2], '
        '"min": "-inf", "max": "inf", "data": [[0.5, "inf"], ["-inf", -0.0]]}\n'
    )


@given(
    value=st.sampled_from(TYPES).flatmap(lambda t: arrays.arrays(t, arrays.array_shapes(min_dims=0, min_side=0))),
    name=st.text(st.characters()) | st.just('", "outputSlot": nan \\u'),
)
def test_round_trip(tmp_path, monkeypatch, value, name):
    monkeypatch.setattr(_traces, "_BLOCK", 5)
    path, value = tmp_path / "t", value.T
    path.unlink(missing_ok=True)
    debug_tensor(value, name, guid=3, slot=1, file=path)
    assert list(strictly(path.read_text())) == ["layerGuid", "layerName", "outputSlot", "shape", "min", "max", "data"]
    (record,) = read_trace(path)
    assert (record.layer_guid, record.layer_name, record.output_slot, record.shape) == (3, name, 1, value.shape)
    np.testing.assert_equal(record.data.tolist(), value.tolist())
    extremes = [value.min().item(), value.max().item()] if value.size else [None, None]
    assert all(a == b or (a != a and b != b) for a, b in zip((record.min, record.max), extremes, strict=True))


@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn])
def test_narrow_floats(dtype):
    debug_tensor(np.array([0.375, np.nan], dtype), "x", file=(stream := io.StringIO()))
    assert strictly(stream.getvalue())["data"] == [0.375, "nan"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
def test_arm_nn_output_as_people_save_it(tmp_path, encoding, ending):
    (tmp_path / "t").write_bytes(ARM_NN.replace("\n", ending).removesuffix(ending).encode(encoding))
    first, second = read_trace(tmp_path / "t")
    assert (first.layer_guid, first.layer_name, first.min, first.max) == (7, 'a\\new "é"', -np.inf, 1e6)
    np.testing.assert_equal(first.data, [[np.nan, np.nan, np.inf], [-np.inf, 1e6, 2]])
    assert (second.layer_name, second.data.tolist()) == ("nan, inf", [3])


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (GOOD[:-6], "cut off"),
        (GOOD[:6], "cut off"),
        (GOOD[20:], "start is missing"),
        (GOOD.replace("[1, 2]", "[1, 2, 3]"), "disagrees with its shape"),
        (GOOD.replace("[1, 2]", "[[1], [2]]"), "disagrees with its shape"),
        (GOOD.replace("[2]", "[99999999999999]"), "disagrees with its shape"),
        (GOOD.replace("[1, 2]", '[1, "2"]'), "expected a number"),
        (GOOD.replace("[1, 2]", "[" * 10**5 + "]" * 10**5), "limit of 64"),
        (GOOD.replace('"min": 1, ', ""), "lacks min"),
        (GOOD.replace('"x"', "null"), "layerName must be a string, not null"),
        (GOOD[:-1] + GOOD, "not valid JSON"),
    ],
    ids=range(11),
)
def test_damage_is_reported_with_file_and_line(tmp_path, line, cause):
    (tmp_path / "t").write_text(GOOD + "log\n" + line)
    records = read_trace(tmp_path / "t")
    assert next(records).data.tolist() == [1, 2]
    with pytest.raises(TraceError, match=f"/t, line 3: .*{cause}"):
        next(records)


@given(
    start=st.integers(0, len(GOOD)),
    length=st.integers(0, 9),
    filling=st.binary(max_size=5) | st.sampled_from([b"[", b'"', b"null", b"-1"]),
)
def test_any_damage_gives_records_or_a_trace_error(tmp_path, start, length, filling):
    (tmp_path / "t").write_bytes(GOOD.encode() * 2 + GOOD[:start].encode() + filling + GOOD[start + length :].encode())
    shapes = []
    with contextlib.suppress(TraceError):
        shapes.extend((record.shape, record.data.shape) for record in read_trace(tmp_path / "t"))
    assert shapes[:2] == [((2,), (2,))] * 2 and all(stated == found for stated, found in shapes)


def test_memory_stays_flat(tmp_path):
    values = np.random.default_rng(0).normal(size=(2, 2**18))
    debug_tensor(values[:, :20000], "warm", file=tmp_path / "t")
    tracemalloc.start()
    debug_tensor(values, "x", file=tmp_path / "t")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 4 * 2**20 < (tmp_path / "t").stat().st_size / 2
    assert np.array_equal([*read_trace(tmp_path / "t")][1].data, values)


def test_a_line_is_whole_or_absent(tmp_path):
    text = """
import resource, lbsummary.debug
resource.setrlimit(resource.RLIMIT_FSIZE, (999, 999))
for value in ([1], [2] * 9999):
    lbsummary.debug.debug_tensor(value, "x", file="t")
"""
    (tmp_path / "t").write_text("a line without an end")
    assert "File too large" in run(tmp_path, "-c", text, check=False).err
    assert [record.data.tolist() for record in read_trace(tmp_path / "t")] == [[1]]


@pytest.mark.mpi
def test_ranks_that_share_a_path_keep_their_lines_whole(tmp_path):
    text = "import lbsummary.debug as d\nfor _ in range(9): d.debug_tensor(range(50000), 'x', file='t')"
    run(tmp_path, "-c", text, launcher="mpirun", ranks=3)
    assert [record.max for record in read_trace(tmp_path / "t")] == [49999] * 27
