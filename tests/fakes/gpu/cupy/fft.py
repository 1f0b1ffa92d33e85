"""Fourier transforms."""

import numpy as np

from ._core.routines import deferred

fftn, ifftn = deferred(np.fft.fftn), deferred(np.fft.ifftn)
rfftn, irfftn = deferred(np.fft.rfftn), deferred(np.fft.irfftn)
