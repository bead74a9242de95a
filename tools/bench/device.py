"""Prefill and decode on a device, beside the cpu backend and transformers with accelerate.

Invariant: transformers is never at a disadvantage. Its weights alone may fill both budgets, and it
computes in the checkpoint's own type. Each side's peak memory is reported beside its speed.
"""

import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from statistics import median
from tempfile import TemporaryDirectory
from time import perf_counter
from typing import Any

from woodstar.runtime.memory.vram import DRIVER_BYTES
from woodstar.runtime.options import format_size
from woodstar.tools.bench.child import Child
from woodstar.tools.bench.speed import ours
from woodstar.tools.bench.subject import Subject
from woodstar.tools.bench.trial import (
    PHASES,
    TEMPERATURE,
    TOP_K,
    Outcome,
    Timed,
    Trial,
    device_bytes,
    time_phases,
    warm_up,
)
from woodstar.tools.console import notify, table
from woodstar.traces import system


@dataclass(frozen=True)
class Run:
    outcome: Outcome
    ram: int  # the peak resident size
    vram: int | None  # the peak of torch's allocator, which only CUDA keeps


def measure(subject: Subject, trial: Trial, repeats: int) -> dict[str, list[Run]]:
    """The sides take turns, each in a new process. Ours decode the tokens that the peer chose."""
    on_device = subject.options
    on_cpu = replace(on_device, backend="cpu", device="cpu", vram=None)
    sides = {f"torch on {on_device.device}": on_device, "cpu backend": on_cpu}
    runs: dict[str, list[Run]] = {side: [] for side in (*sides, "transformers")}
    for number in range(1, repeats + 1):
        notify(f"round {number} of {repeats}")
        seeded = replace(trial, seed=number)
        peer = Child[Run](_with_peaks, _transformers, subject, seeded).result()
        runs["transformers"].append(peer)
        for side, options in sides.items():
            arguments = subject.model, options, seeded, peer.outcome.tokens
            runs[side].append(Child[Run](_with_peaks, ours, *arguments).result())
    return runs


async def _with_peaks(emit: Callable[[Run], None], work: Any, *arguments: object) -> None:
    def report(outcome: Outcome) -> None:
        torch = sys.modules.get("torch")
        vram = torch.cuda.max_memory_reserved() if torch and torch.cuda.is_initialized() else None
        emit(Run(outcome, system.peak_resident_bytes(), vram))

    await work(report, *arguments)


async def _transformers(emit: Callable[[Outcome], None], subject: Subject, trial: Trial) -> None:
    import torch
    from transformers import AutoModelForCausalLM

    plan, device = subject.plan, subject.plan.device
    torch.set_num_threads(plan.threads)
    torch.manual_seed(trial.seed)
    memory: dict[int | str, int] = {"cpu": plan.budget}
    if device and device.name != "cpu":
        memory[0 if device.name == "cuda" else "mps"] = device.budget - DRIVER_BYTES[device.name]

    async def complete(prompt: list[int], count: int) -> Timed:
        tokens: list[int] = []
        times, past, read = [perf_counter()], None, device_bytes()
        for _ in range(count):
            ids = torch.tensor([tokens[-1:] or prompt], device=subject.options.device)
            output = model(ids, past_key_values=past, use_cache=True, logits_to_keep=1)
            best, past = output.logits[0, -1].float().topk(TOP_K), output.past_key_values
            tokens.append(int(best.indices[(best.values / TEMPERATURE).softmax(0).multinomial(1)]))
            times.append(perf_counter())
        read = device_bytes() - read
        return Timed(len(prompt), times[1] - times[0], tokens, times[-1] - times[1], read)

    # Not the system's temporary folder, which may be in RAM.
    with TemporaryDirectory(prefix=".offload-", dir=".") as offload, torch.no_grad():
        model = AutoModelForCausalLM.from_pretrained(
            subject.files[0].parent, device_map="auto", max_memory=memory, offload_folder=offload
        )
        await warm_up(trial, complete)
        outcome = await time_phases(trial, complete)
    emit(outcome)


def as_json(side: str, runs: Sequence[Run]) -> dict[str, Any]:
    rates = {p: median(run.outcome.speeds[p].tokens_per_second for run in runs) for p in PHASES}
    ram, vram = max(run.ram for run in runs), max(run.vram or 0 for run in runs)
    return {"engine": side, **rates, "peak_ram": ram, "peak_vram": vram or None}


def summary(rows: Sequence[dict[str, Any]]) -> str:
    """Of rows from `as_json`."""
    lines = [["engine", "prefill tokens/s", "decode tokens/s", "peak RAM", "peak VRAM"]]
    for row in rows:
        peaks = (format_size(row[key]) if row[key] else "" for key in ("peak_ram", "peak_vram"))
        lines.append([row["engine"], *(f"{row[phase]:.4g}" for phase in PHASES), *peaks])
    return table(lines, labels=1)
