"""Transcribe audio files with Whisper, in one batch. It needs the plugin's `audio` extra."""

import argparse
import io
import shutil
import subprocess

from vllm import LLM, SamplingParams
from vllm.multimodal.media.audio import load_audio

RATE = 16_000
WINDOW = 30 * RATE


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="openai/whisper-tiny")
    parser.add_argument("--file-path", nargs="+", help="by default, espeak-ng says a sentence")
    parser.add_argument("--language", default="en")
    args = parser.parse_args()
    if args.file_path:
        files = {path: path for path in args.file_path}
    elif shutil.which("espeak-ng"):
        speech = subprocess.check_output(
            ["espeak-ng", "-s140", "-ven-us", "--stdout", "Good morning."]
        )
        files = {"espeak-ng": io.BytesIO(speech)}
    else:
        parser.error("give --file-path, or install espeak-ng")

    # A prompt takes 30 seconds. The server's routes choose quiet places to cut.
    pieces = []
    for name, file in files.items():
        samples, _ = load_audio(file, sr=RATE)
        pieces += [(name, at, samples[at : at + WINDOW]) for at in range(0, len(samples), WINDOW)]
    start = f"<|startoftranscript|><|{args.language}|><|transcribe|><|notimestamps|>"
    prompts = [
        {"prompt": start, "multi_modal_data": {"audio": (clip, RATE)}} for *_, clip in pieces
    ]
    results = LLM(args.model).generate(prompts, SamplingParams(temperature=0, max_tokens=200))
    for (name, at, _), result in zip(pieces, results, strict=True):
        print(f"{name}, {at // RATE} s:{result.outputs[0].text}")


if __name__ == "__main__":
    main()
