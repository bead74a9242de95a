"""What clients send to other servers: llama.cpp, vLLM, SGLang, Ollama and the hosted ones."""

from collections.abc import Mapping, Sequence
from typing import Any

from woodstar.runtime.server.refusals import Json

# The names of each parameter. If a request gives several, the first in this order counts.
_NAMES = {
    "max_tokens": (
        *("max_output_tokens", "max_completion_tokens", "max_tokens"),
        *("max_new_tokens", "n_predict", "num_predict"),
    ),
    "n": ("n", "n_cmpl"),
    "seed": ("seed", "random_seed"),
    "stop": ("stop_sequences", "stop"),
    "repetition_penalty": ("repetition_penalty", "repeat_penalty"),
    "penalty_window": ("penalty_window", "repeat_last_n"),
    "reasoning_effort": ("reasoning_effort", "reasoningEffort"),
    "think": ("enable_thinking", "think"),
    "thinking_budget": (
        *("thinking_budget", "thinking_budget_tokens", "thinking_token_budget"),
        *("reasoning_budget", "reasoning_budget_tokens"),
    ),
    "json_schema": ("json_schema", "guided_json", "json", "format"),
    "chat_template_kwargs": ("chat_template_kwargs", "chat_template_args"),
}
# Objects that hold more parameters.
_BAGS = ("structured_outputs", "extra_params", "extra_body", "options")
# The values by which a client says "no limit" or "any", with ours for that.
_UNSET: dict[str, tuple[Sequence[Any], Any]] = {
    "max_tokens": ((-1, -2), None),
    "seed": ((-1, 2**32 - 1), None),
    "top_k": ((-1,), 0),
    "penalty_window": ((-1,), None),
    "thinking_budget": ((-1,), None),
    "json_schema": (("",), None),
    "response_format": (({},), None),
    "tool_choice": (("",), None),
    "reasoning_effort": (("", "auto", "default"), None),
}

HINTS = frozenset(
    # The server has one model, whatever a client calls it, and always reuses what it can.
    {"model", "cache_control", "cache_prompt", "n_cache_reuse", "id_slot", "prediction"}
    | {"prompt_cache_key", "prompt_cache_options", "prompt_cache_retention", "promptCacheKey"}
    # These say who is asking, and where and how soon the answer should be made.
    | {"metadata", "client_metadata", "store", "user", "safety_identifier", "session_id"}
    | {"request_id", "service_tier", "inference_geo", "speed", "storage_routing", "priority"}
    | {"provider", "betas", "anthropic_beta", "anthropic_version", "chat_id"}
    | {"litellm_metadata", "extra_headers"}
    # These set up another server's process.
    | {"keep_alive", "num_ctx", "num_batch", "num_gpu", "main_gpu", "num_thread", "low_vram"}
    | {"use_mmap", "use_mlock", "numa", "n_keep", "num_keep", "sse_ping_interval", "ttl"}
    | {"backend_sampling"}
    # These ask for more to be reported, or for a style.
    | {"include", "usage", "stream_options", "diagnostics", "return_token_ids", "return_tokens"}
    | {"timings_per_token", "return_progress", "verbosity", "tool_stream", "max_tool_calls"}
    | {"skip_special_tokens", "spaces_between_special_tokens", "reasoningSummary", "textVerbosity"}
    # These tune a sampler that is refused unless it is off.
    | {"mirostat_tau", "mirostat_eta", "dynatemp_exponent", "xtc_threshold", "dry_base"}
    | {"dry_allowed_length", "dry_penalty_last_n", "dry_sequence_breakers"}
)

# Parameters that we cannot honour, with the values at which they ask for nothing.
IDLE: Mapping[str, Sequence[Any]] = {
    **dict.fromkeys(("mirostat", "dynatemp_range", "xtc_probability", "dry_multiplier"), (0,)),
    **dict.fromkeys(("top_a", "n_probs", "n_indent", "no_repeat_ngram_size"), (0,)),
    **dict.fromkeys(("typical_p", "tfs_z", "length_penalty", "best_of", "n"), (1,)),
    **dict.fromkeys(("top_n_sigma", "t_max_predict_ms"), (0, -1)),
    **dict.fromkeys(("use_beam_search", "include_stop_str_in_output", "safe_prompt"), (False,)),
    **dict.fromkeys(("echo", "logprobs", "post_sampling_probs"), (False,)),
    **dict.fromkeys(("penalize_newline", "penalize_nl", "enable_search"), (False,)),
    **dict.fromkeys(("include_reasoning", "separate_reasoning", "stream_reasoning"), (True,)),
    **dict.fromkeys(("stop_token_ids", "bad_words", "lora", "transforms", "documents"), ([],)),
    **dict.fromkeys(("grammar", "suffix"), ("",)),
    "do_sample": (True,),
    "min_keep": (0, 1),
    "reasoning_format": ("auto", "deepseek"),
}


def respelled(given: Json) -> tuple[Json, dict[str, str]]:
    """A request under our names and without its nulls, and the name that each was given under."""
    asked: Json = {}
    bags = [name for name in _BAGS if isinstance(given.get(name), dict)]
    for source in [*(given[name] for name in bags), given]:
        asked |= {k: v for k, v in source.items() if v is not None and k not in bags}
    spelled = {}
    for ours, names in _NAMES.items():
        if found := [(name, asked.pop(name)) for name in names if name in asked]:
            spelled[ours], asked[ours] = found[0]
    if asked.get("json_schema") == "json":
        asked["json_schema"] = {"type": "object"}
    if isinstance(reasoning := asked.get("reasoning"), bool | str):
        asked["reasoning"] = {"effort" if isinstance(reasoning, str) else "enabled": reasoning}
    for name, (theirs, unset) in _UNSET.items():
        if asked.get(name) in theirs:
            asked[name] = unset
    return asked, spelled
