"""A pretend accelerator, "sim". Its memory is the host's, but autograd gives it a thread as it does a GPU.

It is a model and proves nothing about a real device. Loading it changes PyTorch for the whole process.

- `syncs` counts the reads from the device, each of which would stall a GPU.
- While `capturing` is set, a read raises and is counted in `spoiled`, as during the capture of a CUDA graph.
- While `no_double` is set, float64 raises, as on Apple's MPS.
"""

import contextlib
import ctypes
import hashlib
import subprocess
import tempfile
import types
from pathlib import Path

import torch


def load():
    source, home = Path(__file__).with_name("sim.cpp"), Path(torch.__file__).parent
    digest = hashlib.sha256(source.read_bytes() + bytes(home)).hexdigest()[:12]
    built = Path(tempfile.gettempdir(), f"sim-{digest}.so")
    if not built.exists():
        places = [f"-I{home}/include", f"-L{home}/lib", f"-Wl,-rpath,{home}/lib"]
        flags = ["-std=c++20", "-O0", "-shared", "-fPIC", *places, "-lc10", "-ltorch_cpu"]
        subprocess.run(["g++", source, "-o", built, *flags], check=True)
    library = ctypes.CDLL(str(built))
    torch.utils.rename_privateuse1_backend("sim")
    module = types.ModuleType("torch.sim")
    vars(module).update(
        is_available=lambda: True,
        is_initialized=lambda: True,
        _initialized=True,
        device_count=lambda: 1,
        current_device=lambda: 0,
        _is_in_bad_fork=lambda: False,
        manual_seed_all=lambda seed: None,
        device=lambda device: contextlib.nullcontext(),
        get_rng_state=lambda device=None: torch.get_rng_state(),
        set_rng_state=lambda state, device=None: torch.set_rng_state(state),
        get_amp_supported_dtype=lambda: [torch.float16, torch.bfloat16],
    )
    torch._register_device_module("sim", module)
    names = ("syncs", "capturing", "spoiled", "no_double")
    return types.SimpleNamespace(**{name: ctypes.c_long.in_dll(library, name) for name in names})
