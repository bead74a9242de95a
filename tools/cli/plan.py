"""`woodstar plan`: how a budget would be divided, from a model's headers alone."""

import json
from dataclasses import asdict
from typing import TYPE_CHECKING

from woodstar.runtime.options import DEFAULT_MODEL, Options, format_size, parse_size
from woodstar.tools.cli.console import show, table
from woodstar.tools.cli.options import Json, Model, model_options, shared
from woodstar.tools.synth.label import weights_label

if TYPE_CHECKING:
    from woodstar.runtime.plan import Plan

TYPICAL_DISKS = {"a SATA SSD": 0.5e9, "an NVMe SSD": 3e9}


@shared(options=model_options)
def plan(options: Options, model: Model = DEFAULT_MODEL, as_json: Json = False) -> None:
    """Show how a model would fit, without loading or downloading its weights."""
    from woodstar.pager.probe import disk_rate
    from woodstar.runtime.checkpoint import open_checkpoint
    from woodstar.runtime.models import describe
    from woodstar.runtime.plan import plan_model

    planned = plan_model(model, options)
    checkpoint = open_checkpoint(model, weights=False)
    label = weights_label(checkpoint)
    if options.read_limit is not None:
        disks = {"--read-limit": float(parse_size(options.read_limit))}
    elif checkpoint.downloaded:
        disks = {"this disk": disk_rate(describe(checkpoint).expert_extents)}
    else:
        disks = TYPICAL_DISKS
    if as_json:
        speeds = [
            {"disk": disk, "rate": rate, "tokens_per_second": planned.tokens_per_second(rate)}
            for disk, rate in disks.items()
            if planned.token_read_bytes
        ]
        show(json.dumps({**asdict(planned), "synthetic": label, "expected": speeds}))
    else:
        show(f"{planned.model} ({planned.family})" + (f"\n{label}" if label else ""))
        show(table(_rows(planned, disks), labels=3))


def _rows(plan: "Plan", disks: dict[str, float]) -> list[tuple[str, str, str]]:
    size, paged = format_size, len(plan.paged_layers)
    dense = f"{paged} of {plan.layers} layers are paged" if paged else "always in memory"
    expert_reads = plan.token_read_bytes - plan.dense_read_bytes
    rows = [
        (
            "budget",
            size(plan.budget),
            f"the smallest that works is {plan.smallest_budget >> 20}MiB",
        ),
        ("  runtime", size(plan.runtime_bytes), "interpreter, kernels, tokenizer and scratch"),
        ("  dense weights", size(plan.dense_bytes), dense),
        ("  experts and KV", size(plan.shared_bytes), "experts have what KV is not using"),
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
    if not plan.token_read_bytes:
        return [*rows, ("decode", "in memory", "the disk does not limit it")]
    for disk, rate in disks.items():
        speed = f"{plan.tokens_per_second(rate):.1f} tokens/s"
        rows.append(("decode", speed, f"with {disk} at {rate / 1e9:.1f} GB/s and even routing"))
    return rows
