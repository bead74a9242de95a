"""The manual's pages, and the outside data that some checks compare with."""

import re
from pathlib import Path

REPO = Path(__file__).parents[2]
OUTSIDE_DATA = REPO.parent / "shared" / "data"


def examples(page, language, heading=""):
    """The code blocks of a page, from `heading` on."""
    text = (REPO / page).read_text()
    return re.findall(f"```{language}\n(.*?)```", text[text.index(heading) :], re.DOTALL)
