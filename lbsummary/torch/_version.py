"""Refuses a torch that is too old to be watched rightly."""

import torch

LOWEST = (2, 4)

if tuple(map(int, torch.__version__.split(".")[:2])) < LOWEST:
    raise ImportError(
        f"lbsummary.torch needs torch {LOWEST[0]}.{LOWEST[1]} or later, and this is {torch.__version__}: upgrade it, "
        "or record with Summary's own calls"
    )
