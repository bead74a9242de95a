import json
import os
import resource
import shutil
import signal
from functools import partial

import pytest

from tests.support import bare, tiny, tiny_tokenizer
from tests.support.command import SLOWLY, finish, start
from woodstar.tools.cli import main
from woodstar.tools.console import Meter, printable

GREEDY = ("--temperature", 0, "--ignore-eos", "--threads", 1)
SHORT = (*GREEDY, "--max-tokens", 6)


@pytest.fixture
def model():
    return tiny.safetensors("deepseek_v3")


def ids_of(result):
    return result["choices"][0]["token_ids"]


def test_ids_give_the_tokens_that_transformers_chooses(woodstar, model):
    prompt = [5, 9, 200, 31]
    result = woodstar("run", model, "--ids", prompt, *SHORT, "--precision", "f32", "--json").json
    answer = ids_of(result)
    logits = bare.reference_logits(model, prompt + answer[:-1])
    assert answer == logits[len(prompt) - 1 :].argmax(axis=1).tolist()
    assert result["usage"] == {"prompt_tokens": 4, "cached_tokens": 0, "completion_tokens": 6}
    assert len(result["choices"][0]["logprobs"]) == 6
    assert {"expert_bytes_read", "kv_bytes_written"} <= result["io"].keys()
    assert {"load_s", "prefill_s", "decode_s"} <= result["timing"].keys()


def test_text_goes_to_stdout_made_safe_and_figures_to_stderr(woodstar, model):
    arguments = ("run", model, "-p", "hi", "--seed", 1, "--max-tokens", 300, "--ignore-eos")
    text = woodstar(*arguments, "--json").json["choices"][0]["text"]
    ran = woodstar(*arguments)
    assert printable(text) != text, "the sample must hold control characters"
    assert ran.out.removesuffix("\n") == printable(text).removesuffix("\n")
    assert all(word in ran.err for word in ("tokens/s", "read", "hit rate", "peak memory"))


def test_every_way_to_give_a_prompt_agrees(woodstar, model, tmp_path):
    file = tmp_path / "ma question é.txt"
    file.write_bytes("\ufeffcafé\r\nau lait\r\n\r\n".encode())
    framed = "<|system|>Be brief.<|end|><|user|>café\nau lait<|end|><|assistant|>"
    expected = woodstar("run", model, "--raw", "-p", framed, *SHORT, "--json").json["choices"]
    common = ("run", model, "--system", "Be brief.", *SHORT, "--json")
    assert woodstar(*common, "-p", "café\nau lait").json["choices"] == expected
    assert woodstar(*common, "--prompt-file", file).json["choices"] == expected
    assert woodstar(*common, stdin=file.read_bytes()).json["choices"] == expected


def test_a_file_or_piped_text_goes_before_the_prompt(woodstar, model):
    common = ("run", model, *SHORT, "--json")
    for flags, whole in ((), "the text\n\nSum up"), (("--raw",), "the text\nSum up"):
        ran = woodstar(*common, *flags, "-p", "Sum up", "--prompt-file", "-", stdin=b"the text\n")
        assert ran.json["choices"] == woodstar(*common, *flags, "-p", whole).json["choices"]
        assert "not read" not in ran.err
    assert "is empty" in woodstar(*common, "-p", "Sum up", "--prompt-file", "-").error


@pytest.mark.parametrize("flags", [("-p", "hi"), ("--ids", "1"), ("--rebuild",)])
@pytest.mark.parametrize("waiting", [b"next line\n", b""])
def test_piped_text_that_is_not_the_prompt_is_named_and_left_to_the_loop(
    woodstar, model, tmp_path, monkeypatch, capsys, flags, waiting
):
    named = ("--kv", tmp_path / "a.coli_kv", *SHORT)
    woodstar("run", model, "-p", "one", *named)
    reading, writing = os.pipe()
    with os.fdopen(reading, "rb") as stdin, monkeypatch.context() as patch:
        with os.fdopen(writing, "wb", 0) as pipe:  # It stays open, so a read would never end.
            pipe.write(waiting)
            patch.setattr("sys.stdin", stdin)
            assert main(list(map(str, ("run", model, *flags, *named)))) == 0
        assert stdin.read() == waiting
    assert capsys.readouterr().err.count("--prompt-file -") == bool(waiting)
    turns = woodstar("kv", "inspect", named[1], "--json").json["turns"]
    assert len(turns) == (2 if flags == ("--rebuild",) else 4)


@pytest.mark.parametrize("command", ["run", "chat"])
def test_a_turn_that_the_disk_will_not_take_fails_the_command(woodstar, model, tmp_path, command):
    named = ("--kv", tmp_path / "a.coli_kv", *SHORT, "--no-persist")
    woodstar("run", model, "-p", "one", *named)

    def second_turn(most_bytes):
        limit = partial(resource.setrlimit, resource.RLIMIT_FSIZE, (most_bytes, most_bytes))
        ran = finish(start(command, model, *named, preexec_fn=limit), b"two")
        assert ran.out and "Traceback" not in ran.err
        return ran, len(woodstar("kv", "inspect", named[1], "--json").json["turns"])

    ran, turns = second_turn(64)
    assert "could not be saved" in ran.error and (ran.status, turns) == (1, 2)
    ran, turns = second_turn(named[1].stat().st_size)  # There is room for the transcript alone.
    assert "transcript is saved" in ran.err and (ran.status, turns) == (0, 4)


@pytest.mark.parametrize("command", ["run", "chat"])
def test_a_companion_that_is_set_aside_is_named(woodstar, model, tmp_path, command):
    named = ("--kv", tmp_path / "a.coli_kv", *SHORT, "--no-persist")
    woodstar("run", model, "-p", "one", *named)
    named[1].unlink()
    assert "a.coli_kv.meta.old" in woodstar(command, model, *named, stdin=b"two").err


def test_think_and_template_variables_reach_the_template(woodstar, model, tmp_path):
    template = tmp_path / "chat.jinja"
    template.write_text("{{ messages[0].content }}{{ mood }}{{ '??' if enable_thinking }}")

    def length(*flags):
        arguments = ("run", model, "-p", "1", "--chat-template", template, *SHORT, "--json")
        return woodstar(*arguments, *flags).json["usage"]["prompt_tokens"]

    assert (length("--think", "off"), length("--think", "on")) == (1, 3)
    assert length("--think", "off", "--template-kwargs", '{"mood": "!!!"}') == 4


def test_best_ranks_the_same_samples(woodstar, model):
    arguments = ("run", model, "-p", "hi", "-n", 6, "--seed", 3, "--max-tokens", 5, "--ignore-eos")
    plain = woodstar(*arguments, "--json").json["choices"]
    ranked = woodstar(*arguments, "--best", "--json").json["choices"]
    assert ranked == sorted(plain, key=lambda choice: -sum(choice["logprobs"])) != plain
    assert woodstar(*arguments, "--best").out.startswith(f"[sample {ranked[0]['index'] + 1}, ")


def test_a_batch_answers_in_order_as_single_runs_do(woodstar, model, tmp_path):
    texts = ["long " * 60, "short", *map(str, range(40))]
    lines = [{"turns": [texts[0], "And?"]}, {"messages": [{"role": "user", "content": texts[1]}]}]
    file = tmp_path / "prompts.jsonl"
    file.write_text("\n".join(map(json.dumps, [*lines, *texts[2:], {"ids": [1, 2, 3]}])))
    ran = woodstar("run", model, "--prompts", file, *SHORT, "--json")
    batch = [json.loads(line)["choices"] for line in ran.out.splitlines()]
    assert len(batch) == 43 and "only the first" in ran.err
    for index in 0, 1, 41:
        single = woodstar("run", model, "-p", texts[index], *SHORT, "--json")
        assert batch[index] == single.json["choices"]
    assert batch[42] == woodstar("run", model, "--ids", "1,2,3", *SHORT, "--json").json["choices"]


def test_a_piped_batch_names_the_keys_that_it_does_not_read(woodstar, model):
    lines = b'{"role": "user", "prompt": "one"}\n{"prompt": "two", "max_tokens": 1}\n'
    ran = woodstar("run", model, "--prompts", "-", *SHORT, "--json", stdin=lines)
    singles = [woodstar("run", model, "-p", text, *SHORT, "--json") for text in ("one", "two")]
    batch = [json.loads(line)["choices"] for line in ran.out.splitlines()]
    assert batch == [single.json["choices"] for single in singles]
    assert "no effect: 'role', 'max_tokens'" in ran.err and "not read" not in ran.err


def test_a_bad_line_stops_a_batch_before_any_answer(woodstar, model, tmp_path):
    file = tmp_path / "prompts.jsonl"
    file.write_text(f'"fine"\n\n[1, {len(tiny_tokenizer.TOKENS)}]\n')
    ran = woodstar("run", model, "--prompts", file, *SHORT)
    assert "line 3: token id" in ran.error and ran.out == ""


def test_a_named_conversation_resumes_and_rebuilds(woodstar, model, tmp_path):
    named = ("--kv", tmp_path / "a.coli_kv", *SHORT, "--json")
    first = woodstar("run", model, "-p", "one", *named).json["usage"]
    ran = woodstar("run", model, "-p", "two", *named)
    assert "resumed" in ran.err
    assert ran.json["usage"]["cached_tokens"] == first["prompt_tokens"] + 5

    tuned = tiny.safetensors("deepseek_v3", seed=1)
    assert "--rebuild" in woodstar("run", tuned, "-p", "three", *named).error
    usage = woodstar("run", tuned, "-p", "three", *named, "--rebuild").json["usage"]
    assert usage["cached_tokens"] == 0
    assert usage["prompt_tokens"] > ran.json["usage"]["prompt_tokens"]


def test_the_store_is_kept_only_when_asked_for(woodstar, model, tmp_path):
    def cached(*flags):
        ran = woodstar("run", model, "-p", "x" * 80, *SHORT, "--json", *flags)
        return ran.json["usage"]["cached_tokens"]

    store = ("--cache-dir", tmp_path)
    assert [cached(), cached(), cached(*store), cached(*store, "--no-persist")] == [0] * 4
    assert cached(*store) > 64


@pytest.mark.parametrize("source", ["--prompt-file", "--prompts"])
def test_json_tells_what_the_store_took_or_why_it_took_nothing(woodstar, model, tmp_path, source):
    file = tmp_path / "prompt"
    file.write_text('"hello"')
    arguments = ("run", model, source, file, *SHORT, "--json", "--cache-dir")
    written = woodstar(*arguments, tmp_path / "store").json["io"]["kv_bytes_written"]
    assert written == sum(run.stat().st_size for run in tmp_path.glob("store/*/*.run")) > 0
    (warning,) = woodstar(*arguments, file / "store").json["warnings"]
    assert "could not save" in warning


@pytest.mark.parametrize("command", ["run", "chat"])
def test_a_rebuild_with_nothing_to_say_is_still_done(woodstar, model, tmp_path, command):
    named, tuned = ("--kv", tmp_path / "a.coli_kv", *SHORT), tiny.safetensors("deepseek_v3", seed=1)
    first = woodstar("run", model, "-p", "one", *named, "--json").json["usage"]
    ran = woodstar(command, tuned, *named, "--rebuild")
    assert (ran.status, ran.out) == (0, ""), ran.err
    ran = woodstar("run", tuned, "-p", "two", *named, "--json")
    assert "1 turn" in ran.err and ran.json["usage"]["cached_tokens"] == first["prompt_tokens"] + 6


def test_a_batch_says_which_answers_the_context_cut(woodstar, model, tmp_path):
    file = tmp_path / "prompts.jsonl"
    file.write_text(f"[1]\n{[1] * 30}\n")
    err = woodstar("run", model, "--prompts", file, *SHORT, "--context", 32).err
    assert "line 2: the answer was cut" in err and "line 1" not in err


def test_nothing_is_written_in_the_models_folder(woodstar, model, tmp_path):
    folder, victim = shutil.copytree(model, tmp_path / "model"), tmp_path / "victim"
    (folder / ".coli_kv").symlink_to(victim)

    def listing():
        return {path: path.lstat().st_mtime_ns for path in (folder, *folder.rglob("*"))}

    before = listing()
    for flags in ("--kv", tmp_path / "a.coli_kv"), ("--cache-dir", tmp_path / "store"):
        assert woodstar("run", folder, "-p", "hi", *SHORT, *flags).status == 0
    assert listing() == before and not victim.exists()


def test_an_answer_cut_by_the_context_says_so(woodstar, model):
    assert "is full" in woodstar("run", model, "-p", "hi", *GREEDY, "--context", 32).err
    assert "context of 32" in woodstar("run", model, "-p", "x" * 40, "--context", 32).error


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
@pytest.mark.parametrize("stage", ["load", "prefill", "decode"])
def test_a_signal_at_any_stage_is_quiet_and_loses_no_turn(
    woodstar, model, tmp_path, monkeypatch, stage, number
):
    named, signals = ("--kv", tmp_path / "a.coli_kv", "--json"), [number]
    first = woodstar("run", model, "-p", "one", *named, *SHORT).json["usage"]

    def interrupt(meter, reached, done, total):
        if reached == stage and signals:
            os.kill(os.getpid(), signals.pop())

    monkeypatch.setattr(Meter, "__call__", interrupt)
    ran = woodstar("run", model, "-p", "two", *named, *SLOWLY, *GREEDY)
    assert ran.status == 130 and "error" not in ran.err
    again = woodstar("run", model, "-p", "three", *named, *SHORT)
    assert again.json["usage"]["cached_tokens"] >= first["prompt_tokens"] + 5
    assert "2 turns" in again.err or (stage != "decode" and "1 turn" in again.err)


def test_a_closed_pipe_is_quiet_and_keeps_the_turn(woodstar, model, tmp_path):
    named = ("--kv", tmp_path / "a.coli_kv")
    with start("run", model, "-p", "one", *named, *SLOWLY, *GREEDY) as process:
        assert process.stdout.read(16)  # more than one token, so the first has been fed
        process.stdout.close()
        err = process.stderr.read().decode()
    assert process.returncode == 1 and "Traceback" not in err and "error" not in err
    again = woodstar("run", model, "-p", "two", *named, *SHORT, "--json")
    assert "1 turn" in again.err and 5 < again.json["usage"]["cached_tokens"] < 4000
