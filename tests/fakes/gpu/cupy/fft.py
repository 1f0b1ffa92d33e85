"""Fourier transforms."""

import numpy as np

from ._core.routines import deferred as _deferred


def _modelled(transform):
    def function(a, s, axes, norm=None):
        if s == a.shape:  # up to CuPy 14.2 nothing is then cut or padded, whatever `axes` says
            last = (s[-1],) if transform is np.fft.irfftn else (a.shape[axes[-1]],)
            s = (*[a.shape[axis] for axis in axes[:-1]], *last)
        result = transform(a, s, axes, norm)
        if transform is np.fft.irfftn:
            result += _asymmetry(a, s, axes)
        return result

    function.__name__ = transform.__name__
    return _deferred(function)


def _asymmetry(a, s, axes):
    """Imaginary parts that no real signal's spectrum has. NumPy ignores them; cuFFT need not."""
    rows = np.fft.ifftn(a, s[:-1], axes[:-1]) if axes[:-1] else a
    real = [0, s[-1] // 2] if s[-1] % 2 == 0 and s[-1] // 2 < a.shape[axes[-1]] else [0]
    return rows.take(real, axes[-1]).imag.sum(axes[-1], keepdims=True) / s[-1]


fftn, ifftn = _modelled(np.fft.fftn), _modelled(np.fft.ifftn)
rfftn, irfftn = _modelled(np.fft.rfftn), _modelled(np.fft.irfftn)
