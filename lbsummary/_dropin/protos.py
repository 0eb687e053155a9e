"""The protos of all calls that we do not measure, which tensorboardX builds. Only rank 0 imports this."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from tensorboardX import summary as build
from tensorboardX.onnx_graph import load_onnx_graph
from tensorboardX.openvino_graph import load_openvino_graph
from tensorboardX.proto.event_pb2 import Event, TaggedRunMetadata
from tensorboardX.proto.plugin_hparams_pb2 import HParamsPluginData
from tensorboardX.utils import figure_to_image

from .._records import pixels
from .inputs import array_of, batch_of, check_size, levels_of, tag_of, unmasked

_EXPERIMENT = 0  # The place of the experiment among the three summaries of hyperparameters.


def event_of(summary: Any) -> Any:
    """TensorBoard's protos and tensorboardX's are different classes, with the same bytes."""
    event = Event()
    event.summary.ParseFromString(summary.SerializeToString())
    return event


def copy_of(event: Any) -> Any:
    return Event.FromString(event.SerializeToString())


def histogram(tag: str, values: Any, bins: Any, max_bins: int | None) -> Any:
    return _tagged(tag, build.histogram(tag, *unmasked(values), bins, max_bins))


def histogram_raw(tag: str, totals: Sequence[Any], limits: Any, counts: Any) -> Any:
    if len(limits) != len(counts):
        raise ValueError(f"there are {len(limits)} bucket_limits for {len(counts)} bucket_counts")
    numbers = [float(array_of(total).item()) for total in totals]
    return build.histogram_raw(tag, *numbers, array_of(limits).tolist(), array_of(counts).tolist())


def image(tag: str, images: Any, dataformats: str) -> Any:
    return _tagged(tag, build.image(tag, batch_of(images, dataformats), dataformats="NHWC"))


def drawn(figures: Any, close: bool) -> tuple[Any, str]:
    """The pixels of a figure or of a list of them, and their `dataformats`."""
    sizes = [one.get_size_inches() * one.dpi for one in (figures if isinstance(figures, list) else [figures])]
    width, height = np.max(sizes, axis=0)
    pixels.check_size((len(sizes), int(height), int(width)), "NHW")
    return figure_to_image(figures, close), "NCHW" if isinstance(figures, list) else "CHW"


def image_with_boxes(
    tag: str, picture: Any, boxes: Any, rescale: float = 1, dataformats: str = "CHW", labels: Any = None
) -> Any:
    boxes = array_of(boxes)
    if isinstance(labels, str):
        labels = [labels]
    if labels is not None and len(labels) != len(boxes):
        labels = None
    batch = batch_of(picture, dataformats)
    count, height, width, _ = batch.shape
    pixels.check_size((count, int(height * rescale), int(width * rescale)), "NHW")
    return build.image_boxes(tag, batch, boxes, rescale, "NHWC", labels)


def video(tag: str, frames: Any, fps: float, dataformats: str) -> Any:
    check_size(frames, dataformats)  # The limit is for each frame.
    return _tagged(tag, build.video(tag, levels_of(frames), fps, dataformats))


def audio(tag: str, sound: Any, sample_rate: int) -> Any:
    samples = np.atleast_1d(array_of(sound).squeeze())
    try:
        return build.audio(tag, samples, sample_rate)
    except ModuleNotFoundError:
        if samples.ndim > 1:
            raise
    # A script that was written for torch's writer has never needed the package soundfile.
    from torch.utils.tensorboard.summary import audio as with_torch

    return with_torch(tag, samples, sample_rate)


def text(tag: str, markdown: str) -> Any:
    return build.text(tag, markdown)


def tensor(tag: str, value: Any) -> Any:
    from torch.utils.tensorboard.summary import tensor_proto  # Only torch's writer has this call.

    return tensor_proto(tag, value)


def pr_curve(tag: str, labels: Any, predictions: Any, thresholds: int, weights: Any) -> Any:
    labels, predictions, weights = unmasked(labels, predictions, 1.0 if weights is None else weights)
    return build.pr_curve(tag, labels, predictions, thresholds, weights)


def pr_curve_raw(tag: str, rows: Sequence[Any], thresholds: int) -> Any:
    return build.pr_curve_raw(tag, *map(array_of, rows), thresholds)


def layout(categories: Any) -> Any:
    return build.custom_scalars(categories)


def mesh(tag: str, vertices: Any, colors: Any, faces: Any, config: Any) -> Any:
    return build.mesh(tag, array_of(vertices), _optional(colors), _optional(faces), config or {})


def hparams(values: Mapping[str, Any], metrics: Mapping[str, Any], domains: Mapping[str, Any]) -> list[Any]:
    """The experiment, and the start and end of its session."""
    plain = {name: _plain(value) for name, value in values.items()}
    for name, domain in domains.items():
        if name not in plain or not isinstance(domain, list):
            raise TypeError(f"hparam_domain_discrete[{name!r}] must be a list, and name a hyperparameter")
    summaries = list(build.hparams(plain, metrics))
    plugin = summaries[_EXPERIMENT].value[0].metadata.plugin_data
    content = HParamsPluginData.FromString(plugin.content)
    for info in content.experiment.hparam_infos:
        if info.name in domains:
            info.domain_discrete.extend([_plain(choice) for choice in domains[info.name]])
    plugin.content = content.SerializeToString()
    return summaries


def scalar(tag: str, value: Any) -> Any:
    return _tagged(tag, build.scalar(tag, array_of(value)))


def graph(model: Any, inputs: Any, verbose: bool, strict: bool) -> list[Any]:
    from torch.utils.tensorboard._pytorch_graph import graph as trace  # tensorboardX has none of its own.

    definition, statistics = trace(model, inputs, verbose, use_strict_trace=strict)
    metadata = TaggedRunMetadata(tag="profiler", run_metadata=statistics.SerializeToString())
    return [Event(graph_def=definition.SerializeToString()), Event(tagged_run_metadata=metadata)]


def onnx_graph(path: Any) -> list[Any]:
    return [Event(graph_def=load_onnx_graph(path).SerializeToString())]


def openvino_graph(path: Any) -> list[Any]:
    return [Event(graph_def=load_openvino_graph(path).SerializeToString())]


def _tagged(tag: str, summary: Any) -> Any:
    """tensorboardX rewrites the tags of some calls, so that `acc@1` and `acc#1` would collide."""
    summary.value[0].tag = tag_of(tag)
    return summary


def _optional(value: Any) -> Any:
    return None if value is None else array_of(value)


def _plain(value: Any) -> Any:
    """tensorboardX drops the value of anything but Python's own numbers, strings and functions."""
    if value is None or isinstance(value, str | int | float) or callable(value):
        return value
    has_one_element = hasattr(value, "shape") and np.prod(value.shape) == 1
    return value.item() if has_one_element and not np.ma.is_masked(value) else str(value)
