"""The examples in docs/python.md, as they stand there."""

import re
import textwrap
from pathlib import Path

import pytest

from tests.support import tiny
from woodstar.runtime.options import DEFAULT_MODEL

MANUAL = Path(__file__).parents[3] / "docs" / "python.md"


@pytest.mark.parametrize("real", [False, pytest.param(True, marks=pytest.mark.real)])
def test_the_documented_examples_run(real, tmp_path, monkeypatch, capsys):
    first, *others = re.findall(r"```python\n(.*?)```", MANUAL.read_text(), re.DOTALL)
    opening, _, _ = first.partition("\n\nasyncio.run")
    program = opening + textwrap.indent("".join(others), " " * 8) + "asyncio.run(main())"
    if not real:
        program = program.replace(DEFAULT_MODEL, str(tiny.safetensors()))
    program = program.replace("Sampling(max", "Sampling(seed=0, max")
    program = program.replace("Sampling(n=", "Sampling(seed=0, n=")
    monkeypatch.chdir(tmp_path)
    exec(program.replace('ram="1GiB"', 'ram="1GiB", threads=1'), {})
    printed = capsys.readouterr().out
    assert "tokens a second" in printed and "resumed notes.coli_kv: 1 turn," in printed
