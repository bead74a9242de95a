import pytest

from tests.support import peer, tiny
from woodstar.tools.bench import serve


def test_decode_is_timed_both_ways(woodstar):
    flags = ("--threads", 1, "--max-tokens", 8, "--repeat", 1, "--json")
    rates = woodstar("bench", "serve", tiny.safetensors(), *flags).json["decode"]
    assert rates.keys() == {"python", "http"} and all(rate > 0 for (rate,) in rates.values())


def test_the_peers_best_flags_are_the_baseline():
    def talks(*seconds):
        return [serve.Talk(1, [serve.Answer("", 9, 5, 4, 0.5, each)] * 2) for each in seconds]

    summary = serve.conversation_summary({"woodstar": talks(1, 2, 9), "a": talks(9), "b": talks(8)})
    assert summary.endswith("0.250x")


@pytest.mark.real
def test_both_servers_reuse_the_conversation(woodstar):
    flags = ("--threads", 1, "--max-tokens", 4, "--turns", 2, "--repeat", 1, "--json")
    flags += ("--llama-cpp", peer.program("llama-server"), "--peer-flags", "-fa off")
    talks = woodstar("bench", "serve", tiny.gguf(), *flags).json["talks"]
    assert talks.keys() == {"woodstar", "-fa off"}
    for (talk,) in talks.values():
        first, second = talk["answers"]
        assert second["cached_tokens"] >= first["prompt_tokens"] - 1
