"""Speech made with espeak-ng, and transformers as the oracle for it."""

import functools
import io
import subprocess

import numpy as np
import soundfile
import soxr
import torch
from transformers import WhisperForConditionalGeneration, WhisperProcessor

WHISPER, RATE = "openai/whisper-tiny", 16_000
START = "<|startoftranscript|><|en|><|transcribe|><|notimestamps|>"
_AS_VLLM = dict(suppress_tokens=[], begin_suppress_tokens=[])


def speak(text, voice="en-us", rate=RATE):
    wave = subprocess.run(
        ["espeak-ng", "-s140", "-v", voice, "--stdout", text], capture_output=True, check=True
    )
    samples, own_rate = soundfile.read(io.BytesIO(wave.stdout), dtype="float32")
    return soxr.resample(samples, own_rate, rate)


def as_file(samples, kind="WAV", rate=RATE):
    file = io.BytesIO()
    soundfile.write(file, samples, rate, format=kind)
    return f"speech.{kind.lower()}", file.getvalue()


def audio_prompt(samples, start=START):
    return {"prompt": start, "multi_modal_data": {"audio": (samples, RATE)}}


@functools.cache
def oracle():
    model = WhisperForConditionalGeneration.from_pretrained(WHISPER, dtype=torch.float32)
    return model.requires_grad_(False), WhisperProcessor.from_pretrained(WHISPER)


def features(clips):
    return oracle()[1](clips, sampling_rate=RATE, return_tensors="pt").input_features


def transcribe(clips, language="en", task="transcribe", prompt=None, **options):
    model, processor = oracle()
    if prompt:
        options["prompt_ids"] = processor.get_prompt_ids(prompt, return_tensors="pt")
    tokens = model.generate(features(clips), language=language, task=task, **_AS_VLLM, **options)
    return processor.batch_decode(tokens, skip_special_tokens=True)


def assert_logprobs_match(result, samples):
    prompt, output = result.prompt_token_ids, result.outputs[0]
    ids = torch.tensor([[*prompt, *output.token_ids]])
    logits = oracle()[0](features([samples]), decoder_input_ids=ids).logits[0, len(prompt) - 1 : -1]
    for row, entries in zip(logits.log_softmax(-1).numpy(), output.logprobs, strict=True):
        actual = [entry.logprob for entry in entries.values()]
        np.testing.assert_allclose(actual, row[list(entries)], atol=5e-3, rtol=0)
