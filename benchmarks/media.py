"""Speech and images, beside transformers in one run: python -m benchmarks.media"""

import argparse
import itertools
import statistics
import tempfile
import timeit

from benchmarks.engine import SamplingParams, start
from tests import speech
from tests.models.vision import Oracle, picture, prompt
from vllm_qaic.backends.memory import usable_cores

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
TOKENS = 32
PARAMS = SamplingParams(temperature=0, max_tokens=TOKENS, ignore_eos=True)
EXACTLY = dict(min_new_tokens=TOKENS, max_new_tokens=TOKENS, do_sample=False)
SENTENCE = "Clip number {} says that the river runs past the mill, under the bridge and to the sea."


def time_in_turns(runs, rounds):
    """Time each run in turns after one round to warm up, and print it beside transformers."""
    times = [[timeit.timeit(run, number=1) for run in runs.values()] for _ in range(rounds + 1)]
    medians = dict(zip(runs, map(statistics.median, zip(*times[1:], strict=True)), strict=True))
    for name, seconds in medians.items():
        print(f"{name}: {seconds:.2f} s, {medians['transformers'] / seconds:.2f}x")


def engines(model, **settings):
    """Two engines for a model, by name: one unquantised and one in MXFP6."""
    plain = dict(quantization=None, kv_cache_dtype="auto")
    return {
        "vllm-qaic": start(model, **settings | plain),
        "vllm-qaic, MXFP6": start(model, **settings),
    }


def whisper(rounds):
    """Time the transcription of eight clips."""
    clips = [speech.speak(SENTENCE.format(number)) for number in range(8)]
    prompts = [speech.audio_prompt(clip) for clip in clips]
    runs = {
        name: lambda llm=llm: llm.generate(prompts, PARAMS, use_tqdm=False)
        for name, llm in engines(speech.WHISPER, max_model_len=448, max_num_seqs=8).items()
    }
    runs["transformers"] = lambda: speech.oracle()[0].generate(
        speech.features(clips), language="en", **EXACTLY
    )
    try:
        for kind in ("int8", "float32"):
            runs[f"faster-whisper, {kind}"] = _faster_whisper(clips, kind)
    except ImportError:
        print("faster-whisper is not installed, so it is left out.")
    time_in_turns(runs, rounds)


def _faster_whisper(clips, kind):
    """Make a run of faster-whisper's batched call, for the same number of tokens."""
    from ctranslate2.converters import TransformersConverter
    from faster_whisper import WhisperModel

    with tempfile.TemporaryDirectory() as folder:
        TransformersConverter(speech.WHISPER, copy_files=["tokenizer.json"]).convert(
            folder, force=True
        )
        model = WhisperModel(folder, device="cpu", compute_type=kind, cpu_threads=usable_cores())
    begin = model.hf_tokenizer.encode(speech.START, add_special_tokens=False).ids
    options = dict(beam_size=1, suppress_tokens=[model.hf_tokenizer.token_to_id("<|endoftext|>")])

    def run():
        states = model.encode(speech.features(clips).numpy())
        # It gives at most half of max_length.
        results = model.model.generate(states, [begin] * 8, max_length=2 * TOKENS, **options)
        assert all(len(result.sequences_ids[0]) == TOKENS for result in results)

    return run


def vision(rounds):
    """Time the description of four images."""
    size = dict(size={"longest_edge": 512})
    seeds = itertools.count()
    peer = Oracle(SMOLVLM)
    peer.lm.set_attn_implementation("sdpa")

    def prompts():
        """New images each time, so that no cache helps."""
        parts = ("<|im_start|>User:", "Describe it.<end_of_utterance>\nAssistant:")
        return [
            prompt("idefics3", parts[0], picture(384, 512, next(seeds)), parts[1]) for _ in range(4)
        ]

    def transformers():
        texts, images = zip(
            *((p["prompt"], p["multi_modal_data"]["image"]) for p in prompts()), strict=True
        )
        inputs = peer.processor(text=list(texts), images=list(images), return_tensors="pt", **size)
        peer.lm.generate(**inputs, **EXACTLY)

    runs = {
        name: lambda llm=llm: llm.generate(prompts(), PARAMS, use_tqdm=False)
        for name, llm in engines(
            SMOLVLM, max_model_len=512, max_num_seqs=4, mm_processor_kwargs=size
        ).items()
    }
    time_in_turns(runs | {"transformers": transformers}, rounds)


if __name__ == "__main__":
    parts = {part.__name__: part for part in (whisper, vision)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    parts[args.part](args.rounds)
