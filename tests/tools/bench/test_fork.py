from tests.support import tiny


def test_a_fork_prefills_once_and_holds_its_prompt_once(woodstar):
    work = ("-n", 6, "--prompt-tokens", 600, "--max-tokens", 4, "--expert-cache", "50KiB")
    modes = woodstar("bench", "fork", tiny.gguf(), *work, "--threads", 1, "--json").json["modes"]
    fork, batched, separate = modes["fork"], modes["batched"], modes["separate"]
    assert [mode["prefilled_tokens"] for mode in modes.values()] == [600, 3600, 3600]
    assert [mode["sampled_tokens"] for mode in modes.values()] == [24] * 3
    assert fork["peak_kv_bytes"] < batched["peak_kv_bytes"] / 2
    assert fork["expert_bytes"] < separate["expert_bytes"] / 2
