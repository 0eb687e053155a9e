"""A user's text stays text in all that the debugging tools print, raise or write."""

import io

import pytest

from lbsummary.debug import (
    BlobDebugInformation,
    Checker,
    DebugInformation,
    InspectorManager,
    TensorInspector,
    TraceError,
    debug_tensor,
    read_trace,
)

TEXT = "fc\x1b[2J\r\x07\x7f\x9b\u202e\udc80"


def assert_spelled_out(text):
    assert "fc" in text and text.replace("\n", "").isprintable()


def test_blobs():
    blob = BlobDebugInformation(TEXT, float("nan"))
    with pytest.raises(ValueError, match="gradient has") as raised:
        BlobDebugInformation(TEXT, [1, 2], [1])
    for shown in (blob, [blob], DebugInformation([blob]), blob.detect_first_nan(), raised.value):
        assert_spelled_out(str(shown))


def test_prompts_and_dumps(tmp_path, monkeypatch, capsys):
    InspectorManager.get().reset()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.stdin", io.StringIO(f"{TEXT}\nd\nb\n{TEXT}\nb\n"))
    TensorInspector([1.0]).interactive_print(TEXT)
    TensorInspector([1.0]).check_value(Checker.NAN, interactive=True, tag=TEXT)
    assert_spelled_out(shown := capsys.readouterr().out)
    assert shown.count("fc") == 5
    (dump,) = tmp_path.iterdir()
    assert_spelled_out(dump.name)


def test_traces(tmp_path):
    debug_tensor([1.0], TEXT, file=(path := tmp_path / TEXT))
    assert_spelled_out(path.read_text())
    assert [record.layer_name for record in read_trace(path)] == [TEXT]
    path.write_text('{"layerGuid": 0, \x1b[2J}\n')
    with pytest.raises(TraceError, match="not valid JSON") as raised:
        list(read_trace(path))
    assert_spelled_out(str(raised.value))
