"""Waves of experts that a test chooses, in the form in which the pager gives them."""

import ctypes

import numpy as np

from woodstar.pager.kernels.wave_records import WAVES

_FUNCTION = ctypes.CFUNCTYPE(None, ctypes.c_int64)


class GivenWaves:
    """With `late`, a part that compiled code has not asked for holds nonsense until it does."""

    def __init__(self, waves, late=False):
        self._waves, self._late, self._lacking = iter(waves), late, []
        self._record = np.zeros(1, WAVES)
        self.address = self._record.ctypes.data
        self._functions = {"take": _FUNCTION(self._take), "complete": _FUNCTION(self._complete)}
        for name, function in self._functions.items():
            self._record[name] = ctypes.cast(function, ctypes.c_void_p).value

    def __iter__(self):
        return self._waves

    def _take(self, _):
        record, entries, self._lacking = self._record[0], [], []
        for resident in next(self._waves, ()):
            parts = list(resident.buffers)
            for index in range(record["leading"], len(parts)) if self._late else ():
                parts[index] = np.full_like(parts[index], 0x7F)
                self._lacking.append((parts[index], resident.buffers[index]))
            entries.append([resident.expert, *(part.ctypes.data for part in parts)])
        self._entries = np.array(entries, np.int64)
        record["entries"], record["count"] = self._entries.ctypes.data, len(entries)
        record["words"] = self._entries.shape[-1]

    def _complete(self, _):
        for part, whole in self._lacking:
            part[:] = whole
