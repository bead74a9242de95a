import numpy as np
import pytest
import torch
from transformers import AutoTokenizer, InklingFeatureExtractor, InklingProcessor
from transformers.audio_utils import load_audio

from tests.support import bare, tiny
from tests.support.families.inkling import CHAT_TEMPLATE
from tests.support.sounds import write_sound

MODEL = tiny.safetensors("inkling_mm_model")
SHORT = ("--temperature", 0, "--ignore-eos", "--threads", 1, "--max-tokens", 6)


@pytest.fixture
def flags(tmp_path):
    (template := tmp_path / "audio.jinja").write_text(CHAT_TEMPLATE)
    return (*SHORT, "--chat-template", template)


@pytest.fixture
def clips(tmp_path):
    return [write_sound(tmp_path / f"{seed}.wav", seed=seed) for seed in (1, 2)]


def test_two_clips_and_a_question_give_the_answer_of_transformers(
    woodstar, flags, clips, monkeypatch
):
    given = ("--audio", clips[0], "--audio", clips[1], "-p", "Who?", "--precision", "f32")
    (choice,) = woodstar("run", MODEL, *given, *flags, "--json").json["choices"]
    # It insists on an image processor, which would need torchvision.
    monkeypatch.setattr(InklingProcessor, "check_argument_for_proper_class", lambda *_: None)
    processor = InklingProcessor(
        InklingFeatureExtractor(),
        None,
        AutoTokenizer.from_pretrained(MODEL),
        audio_token="<|observation|>",
    )
    inputs = processor(
        text="<|user|><|observation|><|observation|>Who?<|end|><|assistant|>",
        audio=[load_audio(str(clip), backend="soundfile") for clip in clips],
        return_tensors="pt",
    )
    answer = choice["token_ids"]
    ids = torch.tensor([inputs.input_ids[0].tolist() + answer[:-1]])
    output = bare.reference_model(MODEL)(ids, audio_input_ids=inputs.audio_input_ids)
    logprobs, tokens = output.logits[0, -6:].log_softmax(dim=1).max(dim=1)
    assert answer == tokens.tolist()
    np.testing.assert_allclose(choice["logprobs"], logprobs, atol=2e-4)


def test_the_store_knows_a_clip_by_its_sound_and_not_by_its_name(woodstar, flags, clips, tmp_path):
    def run(clip):
        store = ("--cache-dir", tmp_path / "store")
        return woodstar("run", MODEL, "--audio", clip, *flags, *store, "--json").json

    cold, renamed = run(clips[0]), run(clips[0].rename(tmp_path / "renamed.wav"))
    other = run(clips[1].replace(clips[0]))
    assert cold["usage"]["prompt_tokens"] == other["usage"]["prompt_tokens"] == 23
    assert [each["usage"]["cached_tokens"] for each in (cold, renamed, other)] == [0, 22, 0]
    assert cold["choices"] == renamed["choices"] != other["choices"]


def test_a_conversation_goes_on_without_the_file(woodstar, flags, clips, tmp_path, monkeypatch):
    kv = ("--kv", tmp_path / "talk.coli_kv")
    first = woodstar("run", MODEL, "--audio", clips[0], "-p", "Who?", *flags, *kv, "--json").json
    clips[0].unlink()
    assert "user: [audio] Who?" in woodstar("kv", "inspect", kv[1]).out
    typed, offered = iter(["/edit"]), []

    class Person:
        interactive = True

        async def read(self, prompt, default=""):
            offered.append(default)
            return default or next(typed, None)

    monkeypatch.setattr("woodstar.tools.cli.chat.Piped", Person)
    chatted = woodstar("chat", MODEL, *flags, *kv, "--no-persist")
    assert "user: [audio] Who?" in chatted.err and "Who?" in offered
    second = woodstar("run", MODEL, "-p", "And?", *flags, *kv, "--json").json
    assert second["usage"]["cached_tokens"] == first["usage"]["prompt_tokens"] + 5


def test_refusals_name_their_cause(woodstar, clips, tmp_path):
    deaf = woodstar("run", tiny.safetensors(), "--audio", clips[0], "-p", "Who?")
    assert "tiny-granitemoe has no audio tower" in deaf.error
    assert "no.wav: No such file" in woodstar("run", MODEL, "--audio", tmp_path / "no.wav").error
    assert "--raw" in woodstar("run", MODEL, "--audio", clips[0], "-p", "Who?", "--raw").error


def test_a_conversation_from_the_store_says_that_it_lacks_its_audio(
    woodstar, flags, clips, tmp_path
):
    store, path = ("--cache-dir", tmp_path / "store"), tmp_path / "talk.coli_kv"
    assert woodstar("run", MODEL, "--audio", clips[0], *flags, *store).status == 0
    (listed,) = woodstar("kv", "ls", *store, "--json").json
    assert woodstar("kv", "export", listed["id"], path, *store).status == 0
    again = "run", MODEL, "-p", "And?", *flags, "--kv", path, "--json"
    assert "was fed audio" in woodstar(*again).error
    ran = woodstar(*again, "--rebuild")
    assert "was fed audio" in ran.err and ran.json["usage"]["cached_tokens"] == 0
