"""Audio in prompts.

Invariant: every frame of audio has the same token id, so its key is a hash of its codes, which are
all that the model sees of it. The key carries those codes, so neither is ever without the other.
"""

from base64 import b64decode
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from woodstar.kv.keys import content_key
from woodstar.runtime.audio.parts import audio_parts
from woodstar.traces.errors import WoodstarError


class Frame(int):
    """The key of one position of audio. It stands in a prompt where a token id would."""

    codes: bytes


@dataclass(frozen=True)
class AudioFormat:
    """A frame has a code for each mel band: the nearest of evenly spaced levels of log10 energy."""

    token: int
    bands: int
    levels: int
    lowest: float
    highest: float

    def frames(self, part: Mapping[str, Any]) -> list[Frame]:
        try:
            codes = b64decode(part["codes"], validate=True)
        except (KeyError, TypeError, ValueError):
            codes = b""
        starts = range(0, len(codes) or 1, self.bands)
        return [self.frame(codes[at : at + self.bands]) for at in starts]

    def frame(self, codes: bytes) -> Frame:
        if len(codes) != self.bands or max(codes) >= self.levels:
            raise WoodstarError("audio must come from read_audio, for this model")
        frame = Frame(content_key(self.token, codes))
        frame.codes = codes
        return frame

    def splice(self, ids: list[int], messages: Sequence[Mapping[str, Any]]) -> list[int]:
        """Put each clip of the messages in place of the one token that the template gave it."""
        clips = list(map(self.frames, audio_parts(messages)))
        if not clips:
            return ids
        if (places := ids.count(self.token)) != len(clips):
            raise WoodstarError(
                f"the chat template left {places} places (token {self.token}) "
                f"for {len(clips)} audio clips"
            )
        waiting = iter(clips)
        return [key for id in ids for key in (next(waiting) if id == self.token else (id,))]
