"""As much of CuPy as fastreg uses, on NumPy, for running its kernels in the CUDA simulator.

Like CuPy, it refuses to mix arrays on the host with those on the device. It also refuses work
of fastreg's that is not on the caller's stream, which on a GPU would be a race.
"""

import contextlib
import sys
from types import SimpleNamespace

import numpy as np

_asarray = np.asarray
_entered = []  # streams


class Stream:
    def __init__(self, non_blocking=False):
        self.ptr = id(self) if non_blocking else 0

    def __enter__(self):
        _entered.append(self)

    def __exit__(self, *_):
        _entered.pop()

    @classmethod
    def from_external(cls, other):
        stream = cls()
        _, stream.ptr = other.__cuda_stream__()
        return stream

    def synchronize(self, *_):
        """Simulated work is finished as soon as it is queued."""

    record = wait_event = synchronize


class Device(contextlib.nullcontext):
    id, compute_capability = 0, "70"  # before tensor cores for float64

    def __init__(self, _=0):
        super().__init__()
        self.attributes = {"MultiProcessorCount": 1}


class ndarray(np.ndarray):  # noqa: N801
    device = Device()

    def get(self):
        _check_stream()
        return _plain(self).copy()

    @property
    def __cuda_array_interface__(self):
        return self.__array_interface__

    def __array_ufunc__(self, ufunc, method, *arguments, **options):
        return _run(getattr(ufunc, method), arguments, options)

    def __array_function__(self, function, _, arguments, options):
        return _run(function, arguments, options)

    def __setitem__(self, index, value):
        _check_stream()
        _plain(self)[index] = _plain(value)


def _plain(value):
    if isinstance(value, tuple | list):
        return type(value)(map(_plain, value))
    if isinstance(value, np.ndarray) and not isinstance(value, ndarray) and value.ndim:
        raise TypeError("An array on the host met one on the device.")
    return value.view(np.ndarray) if isinstance(value, ndarray) else value


def _check_stream():
    caller = sys._getframe()
    while caller.f_globals["__name__"] == __name__:
        caller = caller.f_back
    assert _entered or not caller.f_globals["__name__"].startswith("fastreg"), "off the stream"


def _run(function, arguments, options):
    if function is not np.shape:
        _check_stream()
    plain_options = {name: _plain(value) for name, value in options.items()}
    return _on_device(function(*_plain(arguments), **plain_options))


def _on_device(result):
    if isinstance(result, tuple):
        return tuple(map(_on_device, result))
    is_array = isinstance(result, np.ndarray | np.generic)
    return _asarray(result).view(ndarray) if is_array else result


def _wrapped(function):
    return lambda *arguments, **options: _run(function, arguments, options)


def asarray(value, *arguments, **options):
    return _asarray(value, *arguments, **options).view(ndarray)


def refusing_device_arrays(convert):
    """Wrap one of NumPy's conversions, which a real device array does not allow."""

    def checked(value, *arguments, **options):
        if isinstance(value, ndarray) and sys._getframe(1).f_globals["__name__"][:7] == "fastreg":
            raise TypeError("An array on the device was converted without .get().")
        return convert(value, *arguments, **options)

    return checked


def __getattr__(name):
    if name.startswith("__"):
        raise AttributeError(name)
    return _wrapped(getattr(np, name))


def _current_stream():
    return _entered[-1] if _entered else Stream()


cuda = SimpleNamespace(Device=Device, Stream=Stream, get_current_stream=_current_stream)
_as_strided = _wrapped(np.lib.stride_tricks.as_strided)
lib = SimpleNamespace(stride_tricks=SimpleNamespace(as_strided=_as_strided))
