"""Find where a tensor went wrong. Needs no MPI, torch or tensorboardX, and takes the same values as Summary."""

from ._blobs import BlobDebugInformation, BlobType, DebugInformation, Finding, Location
from ._inspector import Checker, TensorInspector
from ._prompts import InspectorManager
from ._traces import TraceError, TraceRecord, debug_tensor, read_trace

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
