"""This rank's view of a recorded step, as the debugging tools show it."""

from dataclasses import dataclass, field

from .._kernels import Soon, resolved
from .._stats import Measurement
from ..debug._blobs import BlobType, DebugInformation, Location, blob_of_moments


@dataclass
class Blob:
    name: str
    layer: str
    size: tuple[int, ...] = ()
    data: Soon[Measurement] = field(default_factory=Measurement)
    diff: Soon[Measurement] = field(default_factory=Measurement)


@dataclass
class Report:
    outputs: list[Blob] = field(default_factory=list)  # Those of the last block.
    parameters: dict[str, Blob] = field(default_factory=dict)

    def debug_information(self) -> DebugInformation:
        """Each layer's parameters stand before its first output, and those of layers without one at the end."""
        waiting: dict[str, list[Blob]] = {}
        for blob in self.parameters.values():
            waiting.setdefault(blob.layer, []).append(blob)
        blobs = [blob for output in self.outputs for blob in (*waiting.pop(output.layer, ()), output)]
        blobs += [blob for rest in waiting.values() for blob in rest]
        outputs = set(map(id, self.outputs))
        return DebugInformation(
            blob_of_moments(
                blob.name,
                blob.size,
                *((BlobType.DATA, Location.TOP) if id(blob) in outputs else (BlobType.PARAM, Location.NONE)),
                resolved(blob.data).moments,
                resolved(blob.diff).moments,
            )
            for blob in blobs
        )
