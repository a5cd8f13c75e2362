"""whisper-tiny, offline and by the server's routes."""

import io
import json

import numpy as np
import openai
import pytest
from vllm import EngineArgs, SamplingParams
from vllm.exceptions import VLLMValidationError
from vllm.multimodal.media.audio import load_audio
from vllm.sampling_params import StructuredOutputsParams

from tests.engines import engine
from tests.servers import FORK, serve
from tests.speech import (
    RATE,
    START,
    WHISPER,
    as_file,
    assert_logprobs_match,
    audio_prompt,
    speak,
    transcribe,
)
from vllm_qaic.errors import UnsupportedError

SENTENCES = ["Good morning.", "The weather is very nice today.", "Please open the window."]
SETTINGS = dict(skip_tokenizer_init=False, max_num_seqs=2, long_prefill_token_threshold=0)
PARAMS = SamplingParams(temperature=0, max_tokens=24, logprobs=20)


def test_more_clips_than_slots_match_transformers(backend):
    clips = [speak(sentence) for sentence in SENTENCES]
    prompts = [audio_prompt(clip) for clip in clips]
    prompts[2] = audio_prompt(
        clips[2], f"<|startofprev|> It is warm in this room, is it not?{START}"
    )
    with engine(WHISPER, backend, **SETTINGS) as llm:
        for bad in (START, audio_prompt(clips[0] * np.nan), audio_prompt(np.ones(31 * RATE))):
            with pytest.raises((VLLMValidationError, ValueError)):
                llm.generate(bad, PARAMS)
        results = llm.generate(prompts, PARAMS, use_tqdm=False)
    for result, clip in zip(results, clips, strict=True):
        assert_logprobs_match(result, clip)
    assert [result.outputs[0].text for result in results[:2]] == transcribe(clips[:2])


@pytest.mark.parametrize("method", [None, "ngram", "suffix"])
def test_with_the_other_features(method):
    keys = dict(comp_ctx_lengths_decode=[8], aic_include_sampler=True, mxfp6=True, mxint8=True)
    settings = SETTINGS | dict(additional_config={"override_qaic_config": keys})
    if method:
        more = dict(prompt_lookup_max=2) if method == "ngram" else {}
        settings["speculative_config"] = dict(method=method, num_speculative_tokens=3, **more)
    bound = SamplingParams(
        temperature=0,
        structured_outputs=StructuredOutputsParams(choice=[" Good morning.", " Good night."]),
    )
    prompts = [audio_prompt(speak(text)) for text in (SENTENCES[2], SENTENCES[0])]
    with engine(WHISPER, **settings) as llm:
        free, chosen = llm.generate(prompts, [SamplingParams(temperature=0), bound])
    assert "window" in free.outputs[0].text
    assert chosen.outputs[0].text == " Good morning."


@pytest.mark.parametrize(
    ("arguments", "named"),
    [(dict(enable_lora=True), "enable_lora"), (dict(runner="pooling"), "pooling")],
)
def test_what_whisper_cannot_have_is_refused(arguments, named):
    with pytest.raises(UnsupportedError, match=named):
        EngineArgs(WHISPER, **arguments).create_engine_config()


@pytest.fixture(scope="module")
def audio():
    with serve(WHISPER, ["--max-num-seqs=2"], FORK) as server:
        transport = openai.DefaultHttpxClient(trust_env=False)
        yield openai.OpenAI(
            base_url=f"{server.url}/v1", api_key="none", max_retries=0, http_client=transport
        ).audio


def heard(audio, file, **options):
    return audio.transcriptions.create(model=WHISPER, file=file, temperature=0, **options).text


@pytest.mark.parametrize(
    ("kind", "rate", "channels"), [("WAV", 8000, 1), ("MP3", 44100, 2), ("FLAC", 48000, 2)]
)
def test_files_as_people_have_them(audio, kind, rate, channels):
    samples = np.stack([speak(SENTENCES[1], rate=rate)] * channels, axis=1)
    file = as_file(samples, kind, rate)
    decoded, _ = load_audio(io.BytesIO(file[1]), sr=RATE)
    assert heard(audio, file, language="en").strip() == transcribe([decoded])[0].strip()


def test_a_detected_language_a_stream_and_a_translation(audio):
    clip, german = speak(SENTENCES[1]), speak("Guten Morgen, meine Damen und Herren.", "de")
    assert heard(audio, as_file(clip)).strip() == transcribe([clip])[0].strip()
    route = audio.transcriptions.with_streaming_response
    with route.create(
        model=WHISPER, file=as_file(clip), language="en", temperature=0, extra_body={"stream": True}
    ) as reply:
        events = [json.loads(line[6:]) for line in reply.iter_lines() if line.startswith("data: {")]
    pieces = [event["choices"][0]["delta"]["content"] for event in events]
    assert len(pieces) > 1 and "".join(pieces).strip() == transcribe([clip])[0].strip()
    translated = audio.translations.create(
        model=WHISPER, file=as_file(german), temperature=0, extra_body={"language": "de"}
    )
    assert translated.text.strip() == transcribe([german], "de", "translate")[0].strip()


@pytest.mark.parametrize("prompt", ["It is warm in this room.", "WINDOW, PLEASE, OPEN"])
def test_a_prompt_is_earlier_speech(audio, prompt):
    clip = speak(SENTENCES[2])
    text = heard(audio, as_file(clip), language="en", prompt=prompt)
    assert text.strip() == transcribe([clip], prompt=prompt)[0].strip()


@pytest.mark.parametrize("most_tokens", [None, 2], ids=["whole", "no last timestamp"])
def test_segments_hold_all_the_text(audio, most_tokens):
    clip = speak(" ".join(SENTENCES))
    reply = audio.transcriptions.create(
        model=WHISPER,
        file=as_file(clip),
        language="en",
        temperature=0,
        response_format="verbose_json",
        extra_body=dict(max_completion_tokens=most_tokens),
    )
    # vLLM puts the first timestamp into the prompt, where transformers draws it.
    more = (
        dict(max_new_tokens=most_tokens + 1, force_unique_generate_call=True) if most_tokens else {}
    )
    (expected,) = transcribe([clip], return_timestamps=True, **more)
    assert "".join(segment.text for segment in reply.segments).split() == expected.split()
    assert reply.text.split() == expected.split()
    assert len(reply.segments) == (1 if most_tokens else 2)
    assert 0 <= reply.segments[-1].start < reply.segments[-1].end <= 30


def test_audio_longer_than_30_seconds(audio):
    silence = np.zeros(29 * RATE, np.float32)
    text = heard(
        audio, as_file(np.concatenate([speak(SENTENCES[1]), silence, speak(SENTENCES[2])]))
    )
    assert "today" in text and "window" in text


@pytest.mark.parametrize(
    "file",
    [("a.wav", b""), ("a.mp3", b"no sound" * 99), as_file(np.zeros(0)), ("a.wav", bytes(2**25))],
    ids=["empty", "corrupt", "no samples", "oversized"],
)
def test_a_bad_file_gets_a_400_and_the_engine_lives(audio, file):
    with pytest.raises(openai.BadRequestError):
        heard(audio, file, language="en")
    assert "morning" in heard(audio, as_file(speak(SENTENCES[0])), language="en")
