"""The examples in the pages on the Python API, reuse and memory, as they stand there."""

import ast
import asyncio
import re
import shlex
import textwrap
from pathlib import Path

import pytest

from tests.support import tiny
from tests.support.places import examples
from woodstar.runtime import Engine
from woodstar.runtime.options import DEFAULT_MODEL


@pytest.mark.parametrize("real", [False, pytest.param(True, marks=pytest.mark.real)])
def test_the_documented_examples_run(real, tmp_path, monkeypatch, capsys):
    first, *others = examples("docs/python.md", "python")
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


def test_the_examples_for_a_notebook_and_a_script_run(capsys):
    model = f"({str(tiny.safetensors())!r}, threads=1, ram"
    cells, script = (text.replace("(ram", model) for text in examples("docs/python.md", "py"))
    names = {"Engine": Engine}
    exec(script, names)
    asyncio.run(eval(compile(cells, "cell", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT), names))
    assert capsys.readouterr().out.strip()


@pytest.mark.parametrize("page", ["reuse.md", "memory.md"])
def test_the_documented_commands_run(page, woodstar, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("batch.jsonl").write_text('{"prompt": "One"}\n{"prompt": "Two"}\n')
    lines = re.findall(r"^woodstar (.*)", "".join(examples(f"docs/{page}", "sh")), re.MULTILINE)
    assert lines
    for line in lines:
        command, *rest = shlex.split(line.replace(DEFAULT_MODEL, ""))
        rest += [] if command == "plan" else ["--max-tokens", 4, "--seed", 0]
        ran = woodstar(command, tiny.safetensors(), *rest, "--threads", 1, stdin=b"Hello\n")
        assert ran.status == 0 and ran.out, ran.err
