"""Records what the layers give out during one block."""

from typing import Any

from torch import Tensor
from torch.utils.hooks import RemovableHandle

from .._backends import torch as tensors
from .._stats import Need
from ._holdings import Holding, Part, Sharing, real_values
from ._model import Layer, Role
from ._options import Options
from ._report import Blob
from ._scribe import Scribe
from ._sharded import FlatHolding, Fsdp2Holding
from ._tensors import is_transformed, tensors_in, unobserved


class Outputs:
    """Each output is measured at once: the next layer may change it in place."""

    def __init__(self, scribe: Scribe, options: Options, holdings: list[Holding]) -> None:
        self.blobs: list[Blob] = []
        self.handles: list[RemovableHandle] = []
        self._scribe, self._options = scribe, options
        self._sharing = Sharing(scribe.recorder.size, False, {}, False)
        self._group = _tensor_parallel_group(holdings) if options.activations else None
        self._saw_a_batch = False

    def wants(self, layer: Layer) -> bool:
        options, name = self._options, layer.output_name
        if not options.activations or name is None:
            return False
        if options.include is None:
            return layer.role is not Role.PARENT or layer.is_compiled
        return options.includes(name, f"activations/{name}", layer.name, f"activations/{layer.name}")

    def record(self, layer: Layer, output: Any) -> None:
        name = layer.output_name or layer.name
        tag, scribe = f"activations/{name}", self._scribe
        with scribe.guard(tag):
            with unobserved():
                parts = [(tensor, self._part_of(tensor)) for tensor in self._chosen(layer, output)]
            for tensor, part in parts:
                if not part.counts:
                    continue
                if (group := self._group_that_may_repeat(tensor)) is None:
                    measured = scribe.stats(tag, part)
                else:
                    measured = scribe.stats_unless_repeated(tag, part, group)
                self.blobs.append(Blob(name, name, tuple(part.values.shape), measured))
                self._await_gradient(tensor, self.blobs[-1])

    def _group_that_may_repeat(self, tensor: Tensor) -> int | None:
        """Among batches, one row is broadcast to all samples, as positions are. One process would make it once."""
        rows = tensor.shape[0] if tensor.dim() > 1 and not tensor.is_nested else 0
        self._saw_a_batch |= rows > 1
        if tensors.is_dtensor(tensor):
            return None
        return 0 if rows == 1 and self._saw_a_batch and self._sharing.ranks > 1 else self._group

    def _chosen(self, layer: Layer, output: Any) -> list[Tensor]:
        """Of a module with children only one: its others are a loss, attention weights or a cache."""
        found = list(tensors_in(output))
        if any(map(is_transformed, found)):
            raise ValueError("inside torch.vmap or torch.func, an output has no values that could be read")
        found = [tensor for tensor in found if tensor.is_floating_point() or tensor.is_complex()] or found
        if layer.role is Role.LEAF or len(found) < 2:
            return found
        if layer.role is Role.PARENT and self._options.include is None:
            return []
        return [next((tensor for tensor in found if tensor.dim()), found[0])]

    def _part_of(self, tensor: Any) -> Part:
        """Data-parallel ranks have other samples, so copies that a mesh does not show are none."""
        if tensors.is_dtensor(tensor):
            return self._sharing.on_mesh(real_values(tensor), tensor.device_mesh, tensor.placements)
        return Part(real_values(tensor), None)

    def _await_gradient(self, tensor: Tensor, blob: Blob) -> None:
        # A view that is changed in place drops out of the graph, but its base stays.
        base = tensor._base
        source = base if base is not None and base.grad_fn is not None and base.numel() == tensor.numel() else tensor
        if source.grad_fn is None:
            return
        index = source.output_nr

        def measure_gradient(gradients: tuple[Tensor | None, ...]) -> None:
            if (gradient := gradients[index]) is not None and not is_transformed(gradient):
                with self._scribe.guard(f"the gradient of {blob.name}"), unobserved():
                    blob.diff = tensors.TensorShard(real_values(gradient)).measure(Need.RANGE)

        self.handles.append(source.grad_fn.register_prehook(measure_gradient))


def _tensor_parallel_group(holdings: list[Holding]) -> int | None:
    """The lowest of the ranks that compute on one batch together with this one, if any do."""
    meshes = {}
    for holding in holdings:
        if isinstance(holding, Fsdp2Holding | FlatHolding):
            layout = holding.layout_in_use
        else:
            layout = getattr(holding.parameter, "_st_info", None) or getattr(holding.parameter, "_spec", None)
        if layout is not None and layout.mesh.size() > 1:
            meshes[id(layout.mesh)] = layout.mesh
    with unobserved():
        return min((int(mesh.mesh.min()) for mesh in meshes.values()), default=None)
