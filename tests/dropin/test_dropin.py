"""One script under tensorboardX's writer, torch's and ours. TensorBoard must read the same from each."""

import inspect
import io
import json
import sys
import wave
from types import SimpleNamespace
from unittest.mock import Mock, call

import numpy as np
import onnx
import pytest
import tensorboardX
import torch
import torch.utils.tensorboard
from matplotlib.figure import Figure
from PIL import Image
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.plugins.hparams.plugin_data_pb2 import HParamsPluginData
from torch.utils.tensorboard.summary import scalar

import lbsummary
from reading import Log, read_runs

WRITERS = {"ours": lbsummary, "tensorboardX": tensorboardX, "torch": torch.utils.tensorboard}
PEERS = ["tensorboardX", "torch"]
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")


def common_script(writer, folder):
    rng = np.random.default_rng(0)
    for step in [0, 1, 1, 5, 2, 3, -4]:
        writer.add_scalar("loss", rng.normal(), step, 100.0 + step)
        writer.add_histogram("weights", rng.normal(step, 1, 5000).astype(np.float32), step, walltime=200.0)
    for value in (1, True, np.float16(2.5), np.array([[3]]), torch.tensor(4.0, requires_grad=True) * 2):
        writer.add_scalar("no_step", value)
    writer.add_scalar("odd_steps", 1.0, 7.9)
    writer.add_scalar(tag="odd_steps", scalar_value=2.0, global_step=torch.tensor(9))
    writer.add_scalar("two_kinds", 1.0, 0)
    writer.add_histogram("two_kinds", np.arange(5), 1, bins=2)
    for step in range(3):
        writer.add_scalars("fit/error", {"train": 1 / (1 + step), "test": torch.tensor(2.0 * step)}, step, 300.0)
    values = rng.normal(size=500)
    for name, options in {"auto": {"bins": "auto"}, "seven": {"bins": 7}, "most": {"max_bins": 60}}.items():
        writer.add_histogram(f"bins/{name}", values, 1, **options)
    writer.add_histogram("bins/edges", torch.from_numpy(values), 1, np.linspace(-4, 4, 9))
    usual, writer.default_bins = writer.default_bins, [-5, 0, 1, 5]
    writer.add_histogram("bins/own_default", values, 1)
    writer.default_bins = usual
    writer.add_histogram_raw("bins/raw", 0, 3, 4, 6, 14, [1, 2, 3], [1, 1, 2], 2)
    writer.add_image("image/chw", torch.from_numpy(rng.random((3, 5, 7), np.float32)), 1)
    writer.add_image("image/hw", rng.integers(0, 256, (5, 7), np.uint8), 1, dataformats="HW")
    writer.add_image("image/rgba", rng.integers(0, 256, (5, 7, 4), np.uint8), 1, 400.0, "HWC")
    writer.add_image("image/grey_and_alpha", rng.integers(0, 256, (2, 5, 7), np.uint8), 1)
    writer.add_image("image/cwh", rng.integers(0, 256, (3, 5, 7), np.uint8), dataformats="CWH")
    writer.add_images("image/batch", rng.random((11, 1, 4, 6), np.float32), 2)
    picture, boxes = np.zeros((3, 40, 40), np.uint8), torch.tensor([[5.0, 5, 30, 30]])
    writer.add_image_with_boxes("image/boxes", picture, boxes, 1, labels=["cat"])
    figure = Figure(figsize=(1, 1))
    figure.add_subplot().plot([0, 1])
    writer.add_figure("figure", figure, 3)
    writer.add_figure("figures", [figure, figure], 3)
    writer.add_text("notes", "**bold** é", 1)
    writer.add_text("notes", "again", 1)
    writer.add_audio("sound", np.sin(np.arange(800) / 9), 2, sample_rate=8000)
    writer.add_pr_curve("pr", rng.integers(0, 2, 100), torch.from_numpy(rng.random(100)), 1, num_thresholds=11)
    writer.add_pr_curve_raw("pr_raw", [3, 1], [2, 0], [0, 2], [0, 2], [0.6, 1.0], [1.0, 0.3], 1, 2)
    writer.add_custom_scalars({"fit": {"both": ["Multiline", ["loss", "no_step"]]}})
    writer.add_custom_scalars_multilinechart(["loss"], "one", "title")
    writer.add_custom_scalars_marginchart(["loss", "no_step", "odd_steps"])
    writer.add_mesh("mesh", rng.random((1, 4, 3)), faces=np.array([[[0, 1, 2]]]), global_step=1)
    torch.manual_seed(0)
    writer.add_graph(torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.ReLU()), torch.ones(1, 2))
    for step in (0, 1):
        images = torch.from_numpy(rng.integers(0, 2, (4, 3, 2, 2))).float()
        writer.add_embedding(rng.random((4, 3)), [["a", 1]] * 4, images, step, "words/all", ["name", "count"])
    writer.add_hparams({"lr": 0.1, "kind": "sgd"}, {"hparam/accuracy": 0.5})
    writer.close()
    writer._filename_suffix = ".again"  # Or tensorboardX would truncate its first file, if that is of the same second.
    writer.add_scalar("after_close", 1.0, 1)


def tensorboardx_script(writer, folder):
    rng = np.random.default_rng(1)
    writer.add_scalar("described", 1.5, 1, 10.0, "Shown name", "What it *means*")
    writer.add_scalar("described_by_name", 1.5, 1, summary_description="Only this")
    with writer.use_metadata(global_step=12, walltime=50.0):
        writer.add_scalar("defaults", 1.0)
        writer.add_text("defaults", "text", 13)
    writer.add_images("listed", [rng.random((4, 4, 3)) for _ in range(3)], 1, dataformats="HWC")
    writer.add_image_with_boxes("boxes", np.zeros((30, 30, 3)), np.array([[1, 1, 20, 20]]), 1, 5.0, "HWC", "dog")
    writer.add_video("video", rng.integers(0, 256, (1, 3, 3, 8, 8), np.uint8), 1, fps=2)
    writer.add_audio("stereo", rng.uniform(-1, 1, (50, 2)), 1)
    writer.add_hparams({"flag": True, "act": np.tanh}, {"score": 2.0}, "trial", 7)
    writer.add_onnx_graph(onnx_model_file=onnx_file(folder))
    writer.add_scalars("lines", {"a": 1.0}, 3, 60.0)
    writer.export_scalars_to_json(folder / "scalars.json")
    assert json.loads((folder / "scalars.json").read_text()) == {f"{writer.logdir}/lines/a": [[60.0, 3, 1.0]]}
    writer.file_writer.add_summary(tensorboardX.summary.scalar("own_proto", 3.0), 4)


def torch_script(writer, folder):
    writer.add_scalar("new", 0.1, 1, 10.0, True)
    writer.add_scalar("double", 0.1, 1, new_style=True, double_precision=True)
    writer.add_scalar("as text", "0.25", 1)
    writer.add_scalar("acc@1", 1.0, 1)
    writer.add_scalar("acc#1", torch.tensor(2.0, dtype=torch.bfloat16), 1)
    writer.add_image("out of range", np.linspace(-1, 2, 48, dtype=np.float32).reshape(3, 4, 4), 1)
    writer.add_image_with_boxes("boxes", np.zeros((30, 30, 3)), np.array([[1, 1, 20, 20]]), 1, 5.0, 2, "HWC", ["dog"])
    writer.add_audio("row", torch.zeros(1, 50), 1)
    writer.add_tensor("whole", torch.arange(6.0).reshape(2, 3), 2)
    writer.add_hparams({"lr": 0.1, "kind": "a"}, {"score": 2.0}, {"kind": ["a", "b"], "lr": [0.1, 0.2]}, "trial", 7)
    writer.add_hparams({"size": torch.tensor([3.0])}, {"score": torch.tensor(1.0)}, run_name="other/trial")
    writer.add_onnx_graph(prototxt=onnx_file(folder))
    writer._get_file_writer().add_summary(torch.utils.tensorboard.summary.scalar("own_proto", 3.0), 4)
    assert writer.log_dir == writer.get_logdir() == writer.file_writer.get_logdir() == str(folder)


def onnx_file(folder):
    ends = [[onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [2])] for name in "xy"]
    graph = onnx.helper.make_graph([onnx.helper.make_node("Relu", ["x"], ["y"])], "graph", *ends)
    onnx.save(onnx.helper.make_model(graph), folder / "model.onnx")
    return str(folder / "model.onnx")


def film_strip(frames, fps):
    """In place of moviepy, which would hold Pillow at an old version."""
    return tensorboardX.summary.make_image(np.concatenate(frames), fps)


def run_script(script, name, root):
    with WRITERS[name].SummaryWriter(str(root / name)) as writer:
        script(writer, root / name)
    return root / name


def comparable(tag, plugin, value):
    """What the page shows of a point."""
    if plugin == "images":
        return np.asarray(Image.open(io.BytesIO(value[2])).convert("RGBA")).tolist()
    if plugin == "audio":
        with wave.open(io.BytesIO(value.flat[0])) as sound:
            return sound.getparams()[:4], np.frombuffer(sound.readframes(10**6), np.int16) / 2**15
    if plugin == "histograms" and not tag.startswith("bins/"):  # The default buckets are ours.
        return value[0, 0], value[-1, 1], value[:, 2].sum()
    return value


def assert_same(ours, theirs, peer):
    ours, theirs = ({name_of(run, peer): tags for run, tags in read_runs(one).items()} for one in (ours, theirs))
    assert ours.keys() == theirs.keys()
    for run, tags in theirs.items():
        tags = {tag.replace("_VERTEX", "_1").replace("_FACE", "_2"): series for tag, series in tags.items()}
        tags = {tag.replace("step1", "profiler"): series for tag, series in tags.items()}
        assert ours[run].keys() == tags.keys(), run
        for tag, (metadata, points) in tags.items():
            mine, plugin = ours[run][tag], metadata.plugin_data.plugin_name
            assert mine.metadata.plugin_data.plugin_name == plugin, tag
            if plugin == "hparams":  # tensorboardX gives these no step, and torch that of the metrics.
                assert hparams_in(mine.metadata) == hparams_in(metadata), tag
                continue
            assert mine.metadata.summary_description == metadata.summary_description, tag
            assert plugin == "mesh" or mine.metadata.display_name == metadata.display_name, tag
            assert [point.step for point in mine.points] == [point.step for point in points], tag
            for own, other in zip(mine.points, points, strict=True):
                assert own.wall_time == pytest.approx(other.wall_time, abs=0 if other.wall_time < 1000 else 600), tag
                own, other = comparable(tag, plugin, own.value), comparable(tag, plugin, other.value)
                if plugin == "audio":
                    assert own[0] == other[0] and own[1] == pytest.approx(other[1], abs=1e-4), tag
                elif plugin == "graphs":
                    assert len(own[0]) == len(other[0]), tag
                elif plugin == "histograms":
                    np.testing.assert_allclose(own, other, 1e-6, err_msg=tag)
                else:
                    np.testing.assert_array_equal(own, other, err_msg=tag)


def name_of(run, peer):
    """torch joins the parts of a run of `add_scalars` with underscores. A run of `add_hparams` may be the time."""
    return "<time>" if run[0].isdigit() else run.replace("/", "_") if peer == "torch" else run


def hparams_in(metadata):
    return HParamsPluginData.FromString(metadata.plugin_data.content)


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("common")
    return {name: run_script(common_script, name, root) for name in WRITERS}


@pytest.mark.parametrize("peer", PEERS)
def test_tensorboard_reads_the_same_as_from(folders, peer):
    assert len(read_runs(folders[peer])["."]) > 25
    assert_same(folders["ours"], folders[peer], peer)


@pytest.mark.parametrize("peer", PEERS)
def test_the_projector_gets_the_same_files_as_from(folders, peer):
    def contents(folder):
        files = {str(path.relative_to(folder)): path for path in folder.glob("0000?/*/*")}
        found = {
            name: np.asarray(Image.open(path)).tolist() if "png" in name else path.read_text()
            for name, path in files.items()
        }
        return found, sorted((folder / "projector_config.pbtxt").read_text().split())

    assert len(contents(folders[peer])[0]) == 6 and contents(folders["ours"]) == contents(folders[peer])


@pytest.mark.parametrize(("peer", "script"), [("tensorboardX", tensorboardx_script), ("torch", torch_script)])
def test_the_spellings_of_only(tmp_path, monkeypatch, peer, script):
    monkeypatch.setattr(tensorboardX.summary, "make_video", film_strip)
    assert_same(run_script(script, "ours", tmp_path), run_script(script, peer, tmp_path), peer)


@pytest.mark.parametrize("peer", PEERS)
def test_every_call_and_parameter_is_there_of(peer):
    for name, theirs in vars(WRITERS[peer].SummaryWriter).items():
        if inspect.isfunction(theirs) and (name == "__init__" or not name.startswith("_")):
            ours = inspect.signature(getattr(lbsummary.SummaryWriter, name)).parameters
            missing = set(inspect.signature(theirs).parameters) - {*ours, "kwargs"}
            assert missing <= ({"rescale", "dataformats", "labels"} if "options" in ours else set()), name


@pytest.mark.parametrize("name", ["ours", "torch"])
def test_a_subclass_and_the_code_around_a_writer_find_what_they_look_for(tmp_path, name):
    class Own(WRITERS[name].SummaryWriter):
        def __init__(self, *given):
            super().__init__(*given)
            self.summary, self.images = {"best": 1}, []

        def add_image(self, tag, image, *more, **options):
            self.images.append((tag, image.shape))
            super().add_image(tag, image, *more, **options)

        def close(self):
            for one in (self.all_writers or {}).values():
                one.flush()
            super().close()

    with Own(str(tmp_path), "", 3, 4, 5, ".end") as writer:
        assert (writer.max_queue, writer.flush_secs, writer.filename_suffix) == (4, 5, ".end")
        assert writer.purge_step == (3 if name == "ours" else None)  # torch forgets it once it is written.
        with torch.utils.tensorboard.SummaryWriter(tmp_path / "peer") as peer:
            assert writer.default_bins == peer.default_bins
        assert writer.summary == {"best": 1} and writer.all_writers == {str(tmp_path): writer.file_writer}
        writer.add_figure("figure", Figure(figsize=(1, 1)), 3)
        assert writer.images == [("figure", (3, 100, 100))]
        for add in (writer.add_scalar, writer.add_histogram, lambda tag, one: writer.add_scalars(tag, {"a": one})):
            with pytest.raises(NotImplementedError) as caught:
                add("none", None)
            assert name != "ours" or isinstance(caught.value, TypeError)
        writer.file_writer.event_writer.add_event(Event(step=4, summary=scalar("below", 2.0)))
        writer.file_writer.event_writer.flush()
        assert Log(tmp_path).series("below") == [(4, 2.0)]
    assert writer.file_writer is None
    writer.file_writer = writer.all_writers = None
    writer.add_scalar("again", 1.0, 5)
    assert writer.file_writer.get_logdir() == str(tmp_path)
    writer.close()


def test_writers_that_a_script_adds_are_flushed_and_closed(tmp_path):
    added, replacement = Mock(), Mock()
    with lbsummary.SummaryWriter(tmp_path) as writer:
        writer.all_writers["more"] = added
        with pytest.warns(lbsummary.SummaryWarning, match="not through the file_writer"):
            writer.file_writer = replacement
        assert writer.file_writer is replacement
        writer.flush()
    writer.close()
    assert added.mock_calls == replacement.mock_calls == [call.flush(), call.flush(), call.close()]


def test_masked_elements_are_left_out_or_refused(tmp_path):
    values = np.ma.array([0.1, 0.9, 0.5, 0.6], mask=[0, 0, 1, 0])
    labels, weights = np.ma.array([0, 1, 1, 1], mask=[0, 0, 0, 1]), np.array([1, 2, 3, 4])
    with lbsummary.SummaryWriter(tmp_path / "masked") as writer:
        writer.add_histogram("bins/edges", values, bins=[0, 0.55, 1])
        writer.add_histogram("bins/most", values, max_bins=9)
        writer.add_pr_curve("pr", labels, values, weights=weights)
        for refused in [
            lambda: writer.add_audio("a", values),
            lambda: writer.add_embedding(values.reshape(2, 2)),
            lambda: writer.add_mesh("a", values[1:].reshape(1, 1, 3)),
            lambda: writer.add_pr_curve_raw("a", *[values] * 6),
            lambda: writer.add_histogram_raw("a", 0, 1, 4, 2, 2, [1, 2, 3, 4], values),
            lambda: writer.add_histogram_raw("a", values[2], 1, 4, 2, 2, [1], [4]),
            lambda: writer.add_image_with_boxes("a", np.zeros((3, 4, 4)), values[None]),
            lambda: writer.add_hparams({"lr": 1}, {"score": values[2]}),
        ]:
            with pytest.raises(ValueError, match="masked"):
                refused()
    with tensorboardX.SummaryWriter(str(tmp_path / "plain")) as writer:
        writer.add_histogram("bins/edges", values.compressed(), bins=[0, 0.55, 1])
        writer.add_histogram("bins/most", values.compressed(), max_bins=9)
        writer.add_pr_curve("pr", labels.data[:2], values.data[:2], weights=weights[:2])
    assert_same(tmp_path / "masked", tmp_path / "plain", "tensorboardX")


def test_wandbs_sync_draws_one_warning(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", wandb := SimpleNamespace(patched={"tensorboard": []}))
    lbsummary.SummaryWriter(tmp_path).close()
    wandb.patched["tensorboard"].append(["tensorboardX.writer", "EventFileWriter"])
    with pytest.warns(lbsummary.SummaryWarning, match="sync_tensorboard .* uploads nothing"):
        writer = lbsummary.SummaryWriter(tmp_path)
    for _ in range(2):
        writer.add_scalar("a", 1.0)
        writer.close()
