"""What recording calls leave behind. A new kind of record is a class that fits `Record`, and an entry in `wire`."""

from .base import Batch, Key, Pixels, Record
from .batch import merge_batches, merge_gathered, merge_records

__all__ = ["Batch", "Key", "Pixels", "Record", "merge_batches", "merge_gathered", "merge_records"]
