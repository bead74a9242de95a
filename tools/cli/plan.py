"""`woodstar plan`: how a budget would be divided, from a model's headers alone."""

import json
from dataclasses import asdict, replace
from typing import TYPE_CHECKING

from woodstar.runtime.options import DEFAULT_MODEL, Options, format_size, parse_size
from woodstar.runtime.server.settings import Settings
from woodstar.tools.cli.options import Json, Model, model_options, shared
from woodstar.tools.console import show, table
from woodstar.tools.synth.label import weights_label
from woodstar.traces.errors import WoodstarError

if TYPE_CHECKING:
    from woodstar.runtime.checkpoint import Checkpoint
    from woodstar.runtime.memory.plan import Plan

TYPICAL_DISKS = {"a SATA SSD": 0.5e9, "an NVMe SSD": 3e9}
WORTH_CONVERTING = 1.2  # the least gain in decode speed


@shared(options=model_options)
def plan(options: Options, model: Model = DEFAULT_MODEL, as_json: Json = False) -> None:
    """Show how a model would fit, without loading or downloading its weights."""
    from woodstar.pager.probe import disk_rate
    from woodstar.runtime.checkpoint import open_checkpoint
    from woodstar.runtime.memory.plan import make_plan
    from woodstar.runtime.models import describe
    from woodstar.runtime.text import text_support

    checkpoint = open_checkpoint(model, weights=False)
    architecture, label = describe(checkpoint), weights_label(checkpoint)
    planned = make_plan(checkpoint.name, architecture, options)
    prompts = text_support(checkpoint, options.chat_template)
    serving = Settings().set_aside(architecture.vocabulary, options.context or architecture.context)
    if options.read_limit is not None:
        disks = {"--read-limit": float(parse_size(options.read_limit))}
    elif checkpoint.downloaded:
        disks = {"this disk": disk_rate(architecture.expert_extents)}
    else:
        disks = TYPICAL_DISKS
    converted = _if_converted(checkpoint, planned, options, min(disks.values()))
    if as_json:
        speeds = _speeds(planned, disks) if planned.token_read_bytes else []
        after = converted and {**asdict(converted), "expected": _speeds(converted, disks)}
        extra = {"synthetic": label, "expected": speeds, "converted": after, "serve_bytes": serving}
        show(json.dumps(asdict(planned) | extra | {"prompts": prompts._asdict()}))
    else:
        show(f"{planned.model} ({planned.family})" + (f"\n{label}" if label else ""))
        advice = _advice(planned, converted, disks) if converted else []
        show(table(_rows(planned, disks, serving) + advice, labels=3))
        if prompts.reason:
            show(f"It cannot chat as it is: {prompts.reason}")


def _speeds(plan: "Plan", disks: dict[str, float]) -> list[dict[str, object]]:
    return [
        {"disk": disk, "rate": rate, "tokens_per_second": plan.tokens_per_second(rate)}
        for disk, rate in disks.items()
    ]


def _if_converted(
    checkpoint: "Checkpoint", plan: "Plan", options: Options, rate: float
) -> "Plan | None":
    """The plan for what `convert` writes by default, if the disk is the limit and that helps."""
    from woodstar.runtime.memory.plan import make_plan
    from woodstar.tools.convert.conversion import Conversion

    if not plan.token_read_bytes:
        return None
    try:
        architecture = Conversion(checkpoint, "Q4_0", "Q8_0").result
        after = make_plan(plan.model, architecture, replace(options, ram=plan.budget))
    except WoodstarError:  # it cannot be converted
        return None
    gain = after.tokens_per_second(rate) / plan.tokens_per_second(rate)
    return after if gain >= WORTH_CONVERTING else None


def _advice(before: "Plan", after: "Plan", disks: dict[str, float]) -> list[tuple[str, str, str]]:
    reads = format_size(after.token_read_bytes)
    rows = [
        ("woodstar convert", "would help", "with Q4_0 experts; `woodstar eval` shows the cost"),
        ("  all experts", format_size(after.expert_bytes), f"{after.cache_share:.0%} cached"),
        ("  reads a token", reads, f"in place of {format_size(before.token_read_bytes)}"),
    ]
    for disk, rate in disks.items():
        speed = after.tokens_per_second(rate)
        gain = f"{speed / before.tokens_per_second(rate):.1f} times as fast with {disk}"
        rows.append(("  decode", f"{speed:.1f} tokens/s", gain))
    return rows


def _rows(plan: "Plan", disks: dict[str, float], serving: int) -> list[tuple[str, str, str]]:
    size, paged = format_size, len(plan.paged_layers)
    dense = f"{paged} of {plan.layers} layers are paged" if paged else "always in memory"
    expert_reads = plan.token_read_bytes - plan.dense_read_bytes
    smallest = "the smallest that works is {}MiB".format
    rows = [
        ("budget", size(plan.budget), smallest(plan.smallest_budget >> 20)),
        ("  runtime", size(plan.runtime_bytes), "interpreter, kernels, tokenizer and scratch"),
        ("  dense weights", size(plan.dense_bytes), dense),
        ("  experts and KV", size(plan.shared_bytes), "experts have what KV is not using"),
        ("  woodstar serve", size(serving), "of that, for requests and grammars"),
        ("all experts", size(plan.expert_bytes), f"{plan.cache_share:.0%} of them are cached"),
        ("context", f"{plan.context} tokens", f"the model allows {plan.model_context}"),
        ("KV a token", size(plan.position_bytes), ""),
        ("prefill chunk", f"{plan.chunk} tokens", ""),
        ("threads", str(plan.threads), ""),
        ("reader", plan.reader, ""),
        ("experts a token", size(plan.token_bytes), f"{size(expert_reads)} from disk"),
    ]
    if paged:
        all_dense = size(plan.touched_bytes - plan.token_bytes)
        rows.append(("dense a token", all_dense, f"{size(plan.dense_read_bytes)} from disk"))
    if device := plan.device:
        return [
            *rows,
            (f"{device.name} device", size(device.budget), smallest(device.smallest_budget >> 20)),
            ("  runtime", size(device.runtime_bytes + device.scratch_bytes), "driver and scratch"),
            ("  dense weights", size(device.dense_bytes), ""),
            ("  KV", size(device.kv_bytes), "the rest is fetched from RAM"),
            ("  experts", size(device.expert_bytes), f"{device.cache_share:.0%} of them"),
        ]
    if not plan.token_read_bytes:
        return [*rows, ("decode", "in memory", "the disk does not limit it")]
    for disk, rate in disks.items():
        speed = f"{plan.tokens_per_second(rate):.1f} tokens/s"
        rows.append(("decode", speed, f"with {disk} at {rate / 1e9:.1f} GB/s and even routing"))
    return rows
