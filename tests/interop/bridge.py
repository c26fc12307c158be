"""The Python side of bridge.rs."""

import ctypes
import os
from ctypes import c_bool, c_char_p, c_double, c_size_t, c_uint64, c_void_p, py_object
from pathlib import Path

EXAMPLES = Path(os.environ["GRADTAPE_EXAMPLES"])
LIBRARY = ctypes.CDLL(str(EXAMPLES / "libinterop_bridge.so"))

# A capsule keeps a pointer to its name, so these have to stay alive.
FRESH = {True: b"dltensor_versioned", False: b"dltensor"}
USED = {True: b"used_dltensor_versioned", False: b"used_dltensor"}


def declare(library, name, result, *arguments):
    function = getattr(library, name)
    function.restype, function.argtypes = result, arguments
    return function


new_capsule = declare(ctypes.pythonapi, "PyCapsule_New", py_object, c_void_p, c_char_p, c_void_p)
capsule_pointer = declare(ctypes.pythonapi, "PyCapsule_GetPointer", c_void_p, py_object, c_char_p)
rename_capsule = declare(ctypes.pythonapi, "PyCapsule_SetName", ctypes.c_int, py_object, c_char_p)

declare(LIBRARY, "last_error", c_char_p)
declare(LIBRARY, "tensor_import", c_void_p, c_void_p, c_bool)
declare(LIBRARY, "tensor_export", c_void_p, c_void_p, c_bool)
declare(LIBRARY, "tensor_portable", c_void_p, c_void_p)
declare(LIBRARY, "tensor_address", c_void_p, c_void_p)
declare(LIBRARY, "tensor_sum", c_double, c_void_p)
declare(LIBRARY, "tensor_free", None, c_void_p)
declare(LIBRARY, "gradient", c_void_p, c_void_p, c_void_p)
declare(LIBRARY, "read_tensor", c_void_p, c_char_p, c_char_p)
declare(LIBRARY, "write_tensors", c_bool, c_char_p, c_char_p, c_void_p, c_void_p, c_size_t)
declare(LIBRARY, "log_event", c_bool, c_char_p, c_char_p, c_void_p, c_uint64)
declare(LIBRARY, "read_csv", c_void_p, c_char_p)
declare(LIBRARY, "batch_norm", c_void_p, c_char_p, c_void_p)
declare(LIBRARY, "train", c_bool, c_char_p, c_size_t)


class GradtapeError(Exception):
    pass


def checked(result):
    if not result:
        raise GradtapeError(LIBRARY.last_error().decode())
    return result


class Tensor:
    """A gradtape tensor, which `torch.from_dlpack` and `numpy.from_dlpack` accept."""

    def __init__(self, handle, versioned=True):
        self._as_parameter_ = c_void_p(handle)
        self.versioned = versioned

    def __del__(self):
        LIBRARY.tensor_free(self)

    def __dlpack_device__(self):
        return (1, 0)

    def __dlpack__(self, *, max_version=None, **_):
        versioned = self.versioned and max_version is not None and max_version >= (1, 0)
        return new_capsule(checked(LIBRARY.tensor_export(self, versioned)), FRESH[versioned], None)

    def portable(self) -> "Tensor":
        return Tensor(checked(LIBRARY.tensor_portable(self)))

    def address(self):
        return LIBRARY.tensor_address(self)

    def sum(self):
        return LIBRARY.tensor_sum(self)


def from_dlpack(array, versioned=True):
    capsule = array.__dlpack__(max_version=(1, 0)) if versioned else array.__dlpack__()
    managed = capsule_pointer(capsule, FRESH[versioned])
    # gradtape calls the deleter from here on, even if the import fails.
    rename_capsule(capsule, USED[versioned])
    return Tensor(checked(LIBRARY.tensor_import(managed, versioned)), versioned)


def gradient(x, w):
    return Tensor(checked(LIBRARY.gradient(from_dlpack(x), from_dlpack(w))))


def read(path, name):
    return Tensor(checked(LIBRARY.read_tensor(bytes(path), name.encode())))


def write(kind, path, arrays):
    tensors = [from_dlpack(array) for array in arrays.values()]
    names = (c_char_p * len(arrays))(*(name.encode() for name in arrays))
    handles = (c_void_p * len(arrays))(*(tensor._as_parameter_ for tensor in tensors))
    checked(LIBRARY.write_tensors(kind.encode(), bytes(path), names, handles, len(arrays)))


def log(folder, tag, value, step):
    checked(LIBRARY.log_event(bytes(folder), tag.encode(), from_dlpack(value), step))


def read_csv(path: Path) -> Tensor:
    return Tensor(checked(LIBRARY.read_csv(bytes(path))))


def batch_norm(path: Path, x: object) -> Tensor:
    return Tensor(checked(LIBRARY.batch_norm(bytes(path), from_dlpack(x))))


def train(folder: Path, fails_at: int) -> None:
    checked(LIBRARY.train(bytes(folder), fails_at))
