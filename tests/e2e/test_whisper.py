"""whisper-tiny, with more clips than slots."""

import shutil

import pytest

from tests.e2e.shared import params

pytestmark = pytest.mark.skipif(not shutil.which("espeak-ng"), reason="espeak-ng makes the speech")
SENTENCES = {
    "morning": "Good morning.",
    "window": "Please open the window.",
    "thank": "Thank you very much.",
}


def test_each_clip_is_transcribed():
    from vllm import LLM

    from tests.speech import WHISPER, audio_prompt, speak

    llm = LLM(WHISPER, max_num_seqs=2)
    results = llm.generate([audio_prompt(speak(text)) for text in SENTENCES.values()], params())
    for word, result in zip(SENTENCES, results, strict=True):
        assert word in result.outputs[0].text.lower()
    llm.llm_engine.engine_core.shutdown()
