"""Find where a tensor went wrong. Needs no MPI, torch or tensorboardX, and takes the same values as Summary."""

from ._blobs import BlobDebugInformation, BlobType, DebugInformation, Finding, Location
from ._inspector import Checker, TensorInspector
from ._manager import InspectorManager
from ._trace_reader import TraceError, TraceRecord, read_trace
from ._trace_writer import debug_tensor

__all__ = [
    "BlobDebugInformation",
    "BlobType",
    "Checker",
    "DebugInformation",
    "Finding",
    "InspectorManager",
    "Location",
    "TensorInspector",
    "TraceError",
    "TraceRecord",
    "debug_tensor",
    "read_trace",
]
