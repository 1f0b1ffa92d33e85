"""Fourier transforms."""

import numpy as np

from ._core.routines import deferred as _deferred

fftn, ifftn = _deferred(np.fft.fftn), _deferred(np.fft.ifftn)
rfftn, irfftn = _deferred(np.fft.rfftn), _deferred(np.fft.irfftn)
