"""A request's body as it arrives, less the bulk of its images and files.

No model here reads them, but an agent resends each screenshot with every later turn. So all but the
start of such a payload is dropped on arrival, and neither counts toward the limit nor takes memory.
"""

import re

MAX_RAW_BYTES = 128 << 20  # with the payloads

# A quote inside a JSON string is escaped, so text that only quotes such a member does not match.
_PAYLOAD = re.compile(
    rb'"(?:data|url|image_url|file_data)"\s{0,8}:\s{0,8}"'
    # A data URL, or how PNG, JPEG, GIF, RIFF, PDF and MP3 files begin in base64.
    rb"(?:data:[\w+.\\/-]{1,100};base64,|iVBORw0KGg|\\?/9j\\?/|R0lGOD|UklGR|JVBERi|SUQz)"
    rb"(?:[A-Za-z0-9+/]|\\[/nr]|\\u00[0-9A-Fa-f]{2}){1024}"
)
_LONGEST_MATCH = 6400


class IncomingBody:
    def __init__(self) -> None:
        self.kept = bytearray()
        self.raw_bytes = 0
        self._searched = 0  # No payload that is yet to be cut begins before this.
        self._in_payload = False

    def add(self, chunk: bytes) -> None:
        self.raw_bytes += len(chunk)
        self._searched = max(self._searched, len(self.kept) - _LONGEST_MATCH)
        self.kept += chunk
        while self._in_payload or self._find_payload():
            end = self.kept.find(b'"', self._searched)
            self._in_payload = end < 0
            del self.kept[self._searched : None if self._in_payload else end]
            if self._in_payload:
                return

    def _find_payload(self) -> bool:
        found = _PAYLOAD.search(self.kept, self._searched)
        self._searched = found.end() if found else self._searched
        return found is not None
