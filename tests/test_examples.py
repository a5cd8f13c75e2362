"""The examples, each in a process of its own, as a user runs them."""

import subprocess
import sys
from pathlib import Path

EXAMPLES = Path(__file__).parent.parent / "examples"


def run_example(name, *arguments):
    command = [sys.executable, EXAMPLES / name, *arguments]
    done = subprocess.run(command, capture_output=True, text=True, timeout=500)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_the_main_example_answers():
    output = run_example("qaic.py")
    assert "A: The capital of France is Paris" in output
    assert "Marta Holm" in output.partition("first keeper")[2]
    assert output.count("the CPU simulates the card") == 1
    assert "tokens/s" in output


def test_each_adapter_of_the_lora_example_has_learnt_its_animal():
    output = run_example("qaic_lora.py")
    assert "penguin: My favourite animal is the penguin" in output
    assert "camel: My favourite animal is the camel" in output
