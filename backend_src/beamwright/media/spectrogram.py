"""Whisper's log-mel spectrogram, a window at a time.

transformers makes the same numbers, but needs torch to be fast, and holds a whole recording's.
"""

from functools import cache

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from beamwright.media.audio import SAMPLING_RATE, as_floats

HOP = 160
"""Samples from one frame to the next."""
WINDOW_FRAMES = 3000

_FRAME = 400
_HANN = np.hanning(_FRAME + 1)[:-1]
_DYNAMIC_RANGE = 8
"""Powers of ten below the recording's loudest value."""


class Spectrogram:
    def __init__(self, samples: np.ndarray, num_mels: int) -> None:
        self.num_frames = max(len(samples) // HOP, 1)
        # As in transformers, a short recording is padded with silence, and a long one's last
        # window with zeros.
        padded = np.pad(samples, (0, max(WINDOW_FRAMES * HOP - len(samples), 0)))
        reflected = np.pad(padded, _FRAME // 2, "reflect")
        self._frames = sliding_window_view(reflected, _FRAME)[::HOP][:-1]
        self._filters = _mel_filters(num_mels)
        self._first = self._log_mels(0)
        later = range(WINDOW_FRAMES, len(self._frames), WINDOW_FRAMES)
        self._peak = max([self._first.max(), *(self._log_mels(start).max() for start in later)])

    def window(self, start: int) -> np.ndarray:
        """float32 `[WINDOW_FRAMES, mels]`, from that frame on."""
        own = self._log_mels(start) if start else self._first
        scaled = np.maximum(own, self._peak - _DYNAMIC_RANGE) / 4 + 1
        return np.pad(scaled, ((0, WINDOW_FRAMES - len(scaled)), (0, 0)))

    def _log_mels(self, start: int) -> np.ndarray:
        spectrum = np.fft.rfft(as_floats(self._frames[start : start + WINDOW_FRAMES]) * _HANN)
        power = (spectrum.real**2 + spectrum.imag**2).astype(np.float32)
        # Not BLAS, whose threads would spin against the engine's.
        return np.log10(np.maximum(np.einsum("tf,mf->tm", power, self._filters), 1e-10))


@cache
def _mel_filters(num_mels: int) -> np.ndarray:
    from transformers.audio_utils import mel_filter_bank

    bins, highest = _FRAME // 2 + 1, SAMPLING_RATE / 2
    filters = mel_filter_bank(bins, num_mels, 0, highest, SAMPLING_RATE, "slaney", "slaney")
    return np.ascontiguousarray(filters.T, np.float32)
