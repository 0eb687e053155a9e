"""The `add_*` calls. Their parameters have the names and the order that they have in the other writers."""

from __future__ import annotations

import json
import os
import sys
import time
from collections.abc import Mapping, Sequence
from typing import Any

from .._backends import as_number
from .._base import dynamo, subnormals
from . import inputs, points
from .base import WriterBase


class SummaryWriter(WriterBase):
    """tensorboardX's and torch's SummaryWriter, by one changed import. It flushes by itself.

    Args:
        logdir: A folder or an fsspec URL; also spelled `log_dir`. The default is `runs/<time>_<host><comment>`.
        purge_step: TensorBoard forgets the folder's earlier points from this step on.
        max_queue: Has no effect.
        flush_secs: The time between writes. The default is under a second, or 120 s for a URL and with `append=False`.
        filename_suffix: Ends the name of each event file.
        write_to_disk: False makes every call do nothing.
        comm: "self" is this process alone, whatever launched it. A DTensor or JAX array with shards on other processes
            is refused, unless you pass "self" yourself. With "world" or a communicator, every rank constructs the
            writer, and one run is written: scalars are the mean over the ranks that logged them, histograms are of all
            shards, images show all ranks' tiles, and every other call is rank 0's.
        append: As in Summary.
    """

    def add_scalar(
        self,
        tag: str,
        scalar_value: Any,
        global_step: Any = None,
        walltime: float | None = None,
        display_name: str = "",
        summary_description: str = "",
        *,
        new_style: bool = False,
        double_precision: bool = False,
    ) -> None:
        """One number. A tensor on a GPU is fetched in the background."""
        if (recorder := self._handle.recorder()) is None:
            return
        form = None
        if display_name or summary_description or new_style:
            if not isinstance(display_name, str) or not isinstance(summary_description, str):  # In torch's order.
                new_style, double_precision = bool(display_name), bool(summary_description) or double_precision
                display_name = summary_description = ""
            bits = 64 if double_precision else 32
            form = display_name, summary_description, bits if new_style else 0
        when = self._when(global_step, walltime)
        if type(scalar_value) is not float and not isinstance(scalar_value, str) and not subnormals.are_flushed():
            scalar_value = inputs.plain_if_cheap(scalar_value)
        if form is not None or not points.add_number(tag, self._handle, scalar_value, when):
            self._record(recorder, points.scalar, tag, scalar_value, when, form)

    def add_scalars(
        self, main_tag: str, tag_scalar_dict: Mapping[str, Any], global_step: Any = None, walltime: float | None = None
    ) -> None:
        """Several lines in the chart `main_tag`. Each is a run, in the folder `<main_tag>/<key>`."""
        recorder, when = self._handle.recorder(), self._when(global_step, walltime)
        step, wall_time = when
        for tag, value in tag_scalar_dict.items():
            run = inputs.run_of(main_tag, tag)
            if recorder is not None:
                self._record(recorder, points.scalar, main_tag, value, when, None, run)
            row = [wall_time, None if global_step is None else step, float(as_number(inputs.plain_if_cheap(value)))]
            self.scalar_dict.setdefault(os.path.join(self.get_logdir(), run), []).append(row)

    def export_scalars_to_json(self, path: str | os.PathLike[str]) -> None:
        """Write this process's calls of `add_scalars` since the last export, as `{run: [[time, step, value]]}`."""
        with open(path, "w") as file:
            json.dump(self.scalar_dict, file)
        self.scalar_dict = {}

    def add_histogram(
        self,
        tag: str,
        values: Any,
        global_step: Any = None,
        bins: Any = "tensorflow",
        walltime: float | None = None,
        max_bins: int | None = None,
    ) -> None:
        """The default buckets follow the data. Other `bins` are NumPy's, and need a single process."""
        if (recorder := self._handle.recorder()) is None:
            return
        if isinstance(bins, str) and bins == "tensorflow":
            bins = self.default_bins
        if bins is not inputs.DEFAULT_BINS or max_bins is not None:
            if recorder.size == 1:
                self._check_local(tag, values)
                self._add_built(lambda protos: protos.histogram(tag, values, bins, max_bins), global_step, walltime)
                return
            if recorder.rank == 0:
                with recorder.notices.delivered():
                    message = f"'{tag}' gets the default buckets: bins= and max_bins= need a single process"
                    recorder.notices.warn_once("bins", message)
        self._record(recorder, points.histogram, tag, values, self._when(global_step, walltime))

    def add_histogram_raw(
        self,
        tag: str,
        min: Any,
        max: Any,
        num: Any,
        sum: Any,
        sum_squares: Any,
        bucket_limits: Any,
        bucket_counts: Any,
        global_step: Any = None,
        walltime: float | None = None,
    ) -> None:
        """A histogram that you have counted."""
        self._check_local(tag, min, max, num, sum, sum_squares, bucket_limits, bucket_counts)
        given = tag, (min, max, num, sum, sum_squares), bucket_limits, bucket_counts
        self._add_built(lambda protos: protos.histogram_raw(*given), global_step, walltime)

    def add_image(
        self, tag: str, img_tensor: Any, global_step: Any = None, walltime: Any = None, dataformats: str = "CHW"
    ) -> None:
        """uint8, or any other type with values from 0 to 1. Values outside that are clipped."""
        self._add_picture(tag, img_tensor, dataformats, global_step, walltime)

    def add_images(
        self, tag: str, img_tensor: Any, global_step: Any = None, walltime: Any = None, dataformats: str = "NCHW"
    ) -> None:
        """A batch, or a list of images with the `dataformats` of one, in a grid."""
        if isinstance(img_tensor, list) and "N" not in dataformats.upper():
            dataformats = "N" + dataformats
        self._add_picture(tag, img_tensor, dataformats, global_step, walltime)

    def add_image_with_boxes(
        self,
        tag: str,
        img_tensor: Any,
        box_tensor: Any,
        global_step: Any = None,
        walltime: float | None = None,
        *more: Any,
        **options: Any,
    ) -> None:
        """Each box is (left, top, right, bottom). Also takes `rescale`, `dataformats` and `labels`."""
        if more and isinstance(more[0], str):  # tensorboardX has no `rescale` before them.
            more = options.pop("rescale", 1), *more
        self._check_local(tag, img_tensor, box_tensor)
        given = tag, img_tensor, box_tensor, *more
        self._add_built(lambda protos: protos.image_with_boxes(*given, **options), global_step, walltime)

    def add_figure(
        self, tag: str, figure: Any, global_step: Any = None, close: bool = True, walltime: float | None = None
    ) -> None:
        """A matplotlib figure, or a list of them."""
        if (recorder := self._handle.recorder()) is not None and recorder.size == 1:
            from .protos import drawn

            pixels, dataformats = drawn(figure, close)
            self.add_image(tag, pixels, global_step, walltime, dataformats=dataformats)  # A subclass may override it.
        else:
            self._add_built(lambda protos: protos.image(tag, *protos.drawn(figure, close)), global_step, walltime)
        if close and (pyplot := sys.modules.get("matplotlib.pyplot")):  # Also on the ranks that have not drawn it.
            for one in figure if isinstance(figure, list) else [figure]:
                pyplot.close(one)

    def add_video(
        self,
        tag: str,
        vid_tensor: Any,
        global_step: Any = None,
        fps: float = 4,
        walltime: float | None = None,
        dataformats: str = "NTCHW",
    ) -> None:
        """An animated GIF. It needs the package moviepy."""
        self._check_local(tag, vid_tensor)
        self._add_built(lambda protos: protos.video(tag, vid_tensor, fps, dataformats), global_step, walltime)

    def add_audio(
        self, tag: str, snd_tensor: Any, global_step: Any = None, sample_rate: int = 44100, walltime: Any = None
    ) -> None:
        """Samples from -1 to 1, with a column for each channel if there are two."""
        self._check_local(tag, snd_tensor)
        self._add_built(lambda protos: protos.audio(tag, snd_tensor, sample_rate), global_step, walltime)

    def add_text(self, tag: str, text_string: str, global_step: Any = None, walltime: float | None = None) -> None:
        """Markdown, under `<tag>/text_summary`."""
        self._add_built(lambda protos: protos.text(tag, text_string), global_step, walltime)

    def add_tensor(self, tag: str, tensor: Any, global_step: Any = None, walltime: float | None = None) -> None:
        """A whole torch tensor, to be read back from the file."""
        self._check_local(tag, tensor)
        self._add_built(lambda protos: protos.tensor(tag, tensor), global_step, walltime)

    def add_pr_curve(
        self,
        tag: str,
        labels: Any,
        predictions: Any,
        global_step: Any = None,
        num_thresholds: int = 127,
        weights: Any = None,
        walltime: float | None = None,
    ) -> None:
        """The precision-recall curve of binary labels and predicted probabilities."""
        self._check_local(tag, labels, predictions, weights)
        given = tag, labels, predictions, num_thresholds, weights
        self._add_built(lambda protos: protos.pr_curve(*given), global_step, walltime)

    def add_pr_curve_raw(
        self,
        tag: str,
        true_positive_counts: Any,
        false_positive_counts: Any,
        true_negative_counts: Any,
        false_negative_counts: Any,
        precision: Any,
        recall: Any,
        global_step: Any = None,
        num_thresholds: int = 127,
        weights: Any = None,
        walltime: float | None = None,
    ) -> None:
        """A precision-recall curve that you have counted. `weights` has no effect, as in the other writers."""
        counts = true_positive_counts, false_positive_counts, true_negative_counts, false_negative_counts
        self._check_local(tag, *counts, precision, recall)
        given = tag, (*counts, precision, recall), num_thresholds
        self._add_built(lambda protos: protos.pr_curve_raw(*given), global_step, walltime)

    def add_mesh(
        self,
        tag: str,
        vertices: Any,
        colors: Any = None,
        faces: Any = None,
        config_dict: Mapping[str, Any] | None = None,
        global_step: Any = None,
        walltime: float | None = None,
    ) -> None:
        """Meshes or point clouds, each array of shape (batch, count, 3)."""
        self._check_local(tag, vertices, colors, faces)
        self._add_built(lambda protos: protos.mesh(tag, vertices, colors, faces, config_dict), global_step, walltime)

    def add_custom_scalars(self, layout: Mapping[str, Mapping[str, Sequence[Any]]]) -> None:
        """The Custom Scalars tab, as `{category: {title: ["Multiline" or "Margin", tags]}}`."""
        self._add_built(lambda protos: protos.layout(layout))

    def add_custom_scalars_multilinechart(
        self, tags: Sequence[str], category: str = "default", title: str = "untitled"
    ) -> None:
        """A layout of one chart, with a line for each tag."""
        self.add_custom_scalars({category: {title: ["Multiline", tags]}})

    def add_custom_scalars_marginchart(
        self, tags: Sequence[str], category: str = "default", title: str = "untitled"
    ) -> None:
        """A layout of one chart, from the tags of a value and of its lower and upper bound."""
        if len(tags) != 3:
            raise ValueError(f"a margin chart needs the tags of a value and its two bounds, not {tags!r}")
        self.add_custom_scalars({category: {title: ["Margin", tags]}})

    def add_graph(
        self, model: Any, input_to_model: Any = None, verbose: bool = False, use_strict_trace: bool = True
    ) -> None:
        """Trace a torch module. Only rank 0 runs it, so it must not communicate."""
        self._add_built(lambda protos: protos.graph(model, input_to_model, verbose, use_strict_trace))

    def add_onnx_graph(self, onnx_model_file: Any = None, *, prototxt: Any = None) -> None:
        """The graph in an ONNX file, under either name. It needs the package onnx."""
        self._add_built(lambda protos: protos.onnx_graph(prototxt if onnx_model_file is None else onnx_model_file))

    def add_openvino_graph(self, xmlname: Any) -> None:
        """The graph in an OpenVINO file."""
        self._add_built(lambda protos: protos.openvino_graph(xmlname))

    def add_embedding(
        self,
        mat: Any,
        metadata: Any = None,
        label_img: Any = None,
        global_step: Any = None,
        tag: str = "default",
        metadata_header: Any = None,
    ) -> None:
        """Points for the projector. Its files are written before this returns."""
        self._check_local(tag, mat, label_img)
        if self._is_rank_0():
            from . import embeddings

            step, _ = self._when(global_step, None)
            embeddings.write(
                self._handle.settings.location, inputs.tag_of(tag), step, mat, metadata, metadata_header, label_img
            )

    def add_hparams(
        self,
        hparam_dict: Mapping[str, Any],
        metric_dict: Mapping[str, Any],
        *more: Any,
        hparam_domain_discrete: Mapping[str, list[Any]] | None = None,
        name: str | None = None,
        run_name: str | None = None,
        global_step: Any = None,
    ) -> None:
        """A row of the HParams tab: a run in the folder `name` or `run_name`, by default the time. "." is this run.

        By position, tensorboardX's `name, global_step` and torch's `hparam_domain_discrete, run_name, global_step`
        are told apart by their types.
        """
        if not isinstance(hparam_dict, Mapping) or not isinstance(metric_dict, Mapping):
            raise TypeError("hparam_dict and metric_dict must be dictionaries")
        for given in more:
            if isinstance(given, Mapping):
                hparam_domain_discrete = given
            elif isinstance(given, str | os.PathLike):
                name = os.fspath(given)
            elif given is not None:
                global_step = given
        self._check_local("hparams", *metric_dict.values())
        if not self._is_rank_0():
            return
        from . import protos

        summaries = protos.hparams(hparam_dict, metric_dict, hparam_domain_discrete or {})
        summaries += [protos.scalar(tag, value) for tag, value in metric_dict.items()]
        run = inputs.named_run(name or run_name or time.time(), self._handle.settings.folder)
        events = [protos.event_of(summary) for summary in summaries]
        self._handle.add_events(events, self._when(global_step, None), run)

    def _add_picture(self, tag: str, images: Any, dataformats: str, step: Any, walltime: Any) -> None:
        if (recorder := self._handle.recorder()) is not None and recorder.size > 1:
            self._record(recorder, points.tiles, tag, images, self._when(step, walltime), dataformats)
        else:
            self._check_local(tag, images)
            self._add_built(lambda protos: protos.image(tag, images, dataformats), step, walltime)


dynamo.never_compile(*(call for name, call in vars(SummaryWriter).items() if name.startswith("add_")))
