"""a * x + y, on the GPU."""

import ctypes
from collections.abc import Sequence
from pathlib import Path

_library = ctypes.CDLL(str(Path(__file__).with_name("libsaxpy.so")))
_library.saxpy.argtypes = [ctypes.c_int, ctypes.c_float, ctypes.c_void_p, ctypes.c_void_p]
_library.saxpy.restype = ctypes.c_char_p


def cuda_version() -> str:
    major, rest = divmod(_library.cuda_version(), 1000)
    return f"{major}.{rest // 10}"


def saxpy(a: float, x: Sequence[float], y: Sequence[float]) -> list[float]:
    if not 0 < len(x) == len(y):
        raise ValueError("x and y must have one length, above zero")
    vector = ctypes.c_float * len(x)
    result = vector(*y)
    if error := _library.saxpy(len(x), a, vector(*x), result):
        raise RuntimeError(f"CUDA failed: {error.decode()}")
    return list(result)
