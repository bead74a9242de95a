"""Saved state is keyed on ARITHMETIC_VERSION, so no bit may change while that stays the same.

`python -m tests.runtime.models.test_recorded_bits` records what is missing from
`recorded_bits.json`, for each instruction set that the machine runs.
"""

import ctypes
import json
from functools import cache
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
from xxhash import xxh3_64_hexdigest

from tests.support import bare, tiny
from woodstar.runtime.backends.cpu.build import open_cpu, runnable_instruction_sets
from woodstar.runtime.checkpoint import open_checkpoint
from woodstar.runtime.identity import ARITHMETIC_VERSION

RECORD = Path(__file__).with_name("recorded_bits.json")
MODELS = {"fast": tiny.quantised, "f32": tiny.safetensors}
IDS = [(37 * position**2 + 11) % 256 for position in range(70)]
RECORD_AGAIN = "run `python -m tests.runtime.models.test_recorded_bits`"


def digest(arrays):
    return xxh3_64_hexdigest(b"".join(array.tobytes() for array in arrays))


@cache
def math_library():
    """Kernels call these functions of the C library and NumPy, whose last bits vary by maker."""
    inputs, results = np.linspace(0.01, 20, 4001, dtype=np.float32), []
    for name in "expf", "exp2f", "logf", "log1pf":
        function = ctypes.CFUNCTYPE(ctypes.c_float, ctypes.c_float)((name, ctypes.CDLL(None)))
        results.append(np.float32([function(x) for x in inputs.tolist()]))
    return digest([*results, np.exp(inputs), np.log(inputs)])


def weights_of(family, precision):
    checkpoint = open_checkpoint(MODELS[precision](family))
    config = np.frombuffer(json.dumps(checkpoint.config, sort_keys=True).encode(), np.uint8)
    return digest([config, *(checkpoint.read(t) for _, t in sorted(checkpoint.tensors.items()))])


def bits_of(family, precision, isa):
    """Of the logits and of all the state, after a prefill and two decoded tokens."""
    with patch.object(bare, "open_backend", lambda _, *rest: open_cpu(*rest, isa=isa)):
        run = bare.Bare(MODELS[precision](family), "cpu", precision)
    assert run.backend.arithmetic == f"cpu {isa} {precision}"  # as saved state names it
    logits = run.logits(IDS[:-2]), *(run.step([(0, at, [IDS[at]])]) for at in (68, 69))
    rows = (run.stored(plane, len(IDS)) for plane in run.model.layout.planes)
    return digest([*logits, *rows, *run.carried[0].values()])


@cache
def recorded():
    return json.loads(RECORD.read_text())


@pytest.mark.parametrize("precision", MODELS)
@pytest.mark.parametrize("family", tiny.FAMILIES)
@pytest.mark.parametrize("isa", dict.fromkeys(["portable", runnable_instruction_sets()[0]]))
def test_bits_change_only_with_the_version(isa, family, precision):
    assert recorded()["version"] == ARITHMETIC_VERSION, f"The version is new: {RECORD_AGAIN}."
    if math_library() != recorded()["math_library"]:
        pytest.skip("the bits were recorded with another math library")
    case = recorded()["cases"].get(f"{family} {precision}", {})
    assert case.get("weights") == weights_of(family, precision), (
        f"This tiny model is new or has changed. With the arithmetic as it was, {RECORD_AGAIN}."
    )
    if isa not in case:
        pytest.skip(f"no bits are recorded for {isa}")
    assert bits_of(family, precision, isa) == case[isa], (
        "The bits have changed, so state that users have saved is no longer what this code "
        "computes. If that is meant, raise ARITHMETIC_VERSION in runtime/identity.py, "
        f"{RECORD_AGAIN}, and say in the changelog that the store starts afresh."
    )


def record():
    """Never replaces the bits of the same model and version."""
    heading = {"version": ARITHMETIC_VERSION, "math_library": math_library()}
    old = recorded() if RECORD.exists() else {}
    if old.get("version") != ARITHMETIC_VERSION:
        old = heading | {"cases": {}}
    if old["math_library"] != math_library():
        raise SystemExit("This version's bits were recorded with another math library.")
    cases = {}
    for family in tiny.FAMILIES:
        for precision in MODELS:
            name, weights = f"{family} {precision}", weights_of(family, precision)
            case = old["cases"].get(name, {})
            cases[name] = case = case if case.get("weights") == weights else {"weights": weights}
            for isa in runnable_instruction_sets():
                case[isa] = case.get(isa) or bits_of(family, precision, isa)
    RECORD.write_text(json.dumps(heading | {"cases": cases}, indent=1) + "\n")


if __name__ == "__main__":
    record()
