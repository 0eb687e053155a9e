"""Compiles every variant of the Triton programs for a GPU that need not be there, and prints what the assembly shows.

Usage: compile_triton.py sm_80|sm_90|gfx942 [FOLDER FOR THE ASSEMBLY]

The library's own launch code runs on CPU tensors, with a driver that names the target and launches nothing. So the
variants, and the hints that Triton takes from their arguments, are those of a real run.
"""

import json
import re
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from lbsummary._kernels.streams import Queue
from lbsummary._kernels.triton import launch, screening

TARGETS = {"sm_80": ("cuda", 80, 32), "sm_90": ("cuda", 90, 32), "gfx942": ("hip", "gfx942", 64)}
target = GPUTarget(*TARGETS[sys.argv[1]])
triton.runtime.driver.set_active(
    SimpleNamespace(get_current_device=lambda: 0, get_current_stream=lambda _: 0, get_current_target=lambda: target)
)
torch.version.hip = "any" if target.backend == "hip" else None
compiled, run = {}, triton.JITFunction.run


def compile_only(program, *arguments, warmup, **options):
    kernel = run(program, *arguments, warmup=True, **options)
    compiled.setdefault(kernel.hash, (f"{program.__name__} {variant}", kernel))


def facts_of(kernel):
    if target.backend == "hip":
        code = kernel.asm["amdgcn"]
        registers, spilled = (
            int(re.search(rf"\.{name}: +(\d+)", code)[1]) for name in ("vgpr_count", "private_segment_fixed_size")
        )
        widths = [32 * int(words or 1) for words in re.findall(r"(?:global|buffer)_load_dword(?:x(\d))?", code)]
        atomics = re.findall(r"(?:global|buffer|flat)_atomic_\w+|ds_(?:add|max|cmpst)\w+", code)
        flushes = ".amdhsa_float_denorm_mode_32 3" not in code
    else:
        code = kernel.asm["ptx"]
        cubin = next(path for name, path in kernel.metadata_group.items() if name.endswith(".cubin"))
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin], text=True)
        registers, spilled = (int(re.search(rf"{name}:(\d+)", usage)[1]) for name in ("REG", "STACK"))
        widths = [
            int(count or 1) * int(bits) for count, bits in re.findall(r"ld\.global\S*?(?:\.v(\d))?\.b(\d+)", code)
        ]
        atomics = re.findall(r"\b(?:atom|red)\.[\w.]+", code)
        flushes = ".ftz" in code
    if len(sys.argv) > 2:
        Path(sys.argv[2], f"{kernel.name}.{kernel.hash[:8]}.s").write_text(code)
    return {
        "registers": registers,
        "spilled": spilled,
        "widest_load": max(widths, default=0),
        "atomics": sorted(set(atomics)),
        "flushes_subnormals": flushes,
    }


triton.JITFunction.run = compile_only
cpu = torch.device("cpu")
scratch = launch.Scratch(cpu)
for name in ("float32", "bfloat16", "float16", "float8_e4m3fn"):
    whole = torch.empty(99, 303, dtype=getattr(torch, name))
    for layout, tensor in (("dense", whole), ("strided", whole[:, :99])):
        for counting in (True, False):
            variant = f"{name} {layout} {'histogram' if counting else 'moments'}"
            launch.start_measuring(tensor, counting, scratch)
for dtype in screening.PATTERNS:
    variant = str(dtype).removeprefix("torch.")
    screening.start_screening([torch.empty(9, dtype=dtype)], Queue(cpu))
for name, kernel in compiled.values():
    print(json.dumps({"name": name, **facts_of(kernel)}))
