"""Compiles every variant of the Triton programs for a GPU that need not be there, and prints what the assembly shows.

Usage: compile_triton.py sm_80|sm_90|gfx942 [FOLDER FOR THE ASSEMBLY]

The library's own launch code runs on CPU tensors, with a driver that names the target and launches nothing. So the
variants, and the hints that Triton takes from their arguments, are those of a real run. It fails if a tensor needs
code that the trial of its variant has not run.
"""

import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from lbsummary._kernels.streams import Queue
from lbsummary._kernels.triton.kernel import Layout, Variant, start_trial
from lbsummary._kernels.triton.launch import Scratch
from lbsummary._stats import Need

TARGETS = {"sm_80": ("cuda", 80, 32), "sm_90": ("cuda", 90, 32), "gfx942": ("hip", "gfx942", 64)}
target = GPUTarget(*TARGETS[sys.argv[1]])
triton.runtime.driver.set_active(
    SimpleNamespace(get_current_device=lambda: 0, get_current_stream=lambda _: 0, get_current_target=lambda: target)
)
torch.version.hip = "any" if target.backend == "hip" else None
compiled, run = {}, triton.JITFunction.run


def compile_only(program, *arguments, warmup, **options):
    kernel = run(program, *arguments, warmup=True, **options)
    compiled.setdefault(kernel.hash, (f"{program.__name__} {name}", kernel))
    used.add(kernel.hash)


def float64_in_loops(program):
    loops = re.findall(r"^( +)\} do \{\n(.*?)^\1\}", program, re.MULTILINE | re.DOTALL)
    return any(re.search(r"arith\.\w+f .*f64", body) for _, body in loops)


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
        with tempfile.NamedTemporaryFile() as cubin:
            Path(cubin.name).write_bytes(kernel.asm["cubin"])
            tool = Path(triton.__file__).parent / "backends/nvidia/bin/cuobjdump"
            usage = subprocess.check_output([tool, "-res-usage", cubin.name], text=True, timeout=60)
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
        "float64_in_loops": float64_in_loops(kernel.asm["ttir"]),
        "flushes_subnormals": flushes,
    }


triton.JITFunction.run = compile_only
queue = Queue(torch.device("cpu"))
scratch = Scratch(queue.device)
for type_name in ("float32", "bfloat16", "float16", "float8_e4m3fn"):
    whole = torch.empty(2**32 + 16, dtype=getattr(torch, type_name))  # Memory that is never touched costs nothing.
    cube = whole[: 2**15].view(32, 32, 32)
    dense = [whole[:9001], whole[1:], whole[: 2**14], whole[:1]]
    gaps = [cube[1:, 1:, 1:], cube[:, :, :16], cube[:, 0, 0], whole[::2], whole[:1].expand(2**20)]
    for layout, needs, calls in (
        (Layout.DENSE, (Need.MOMENTS, Need.HISTOGRAM), [[tensor] for tensor in dense]),
        (Layout.GAPS, (Need.MOMENTS, Need.HISTOGRAM), [[tensor] for tensor in gaps]),
        (Layout.MANY, (Need.RANGE, Need.MOMENTS), [dense, dense[:1], dense * 4]),
    ):
        for need in needs:
            name, variant, used = (
                f"{type_name} {layout.name} {need.name}".lower(),
                Variant(whole.dtype, need, layout),
                set(),
            )
            start_trial(variant, queue, scratch)
            tried = set(used)
            for tensors in calls:
                variant.start(tensors, queue, scratch)
                assert used == tried, f"{name} compiles anew for {[(one.shape, one.stride()) for one in tensors]}"
for name, kernel in compiled.values():
    print(json.dumps({"name": name, "triton": triton.__version__, **facts_of(kernel)}))
