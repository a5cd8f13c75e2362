"""A tiny random model with a real tokenizer and chat template."""

from transformers import AutoTokenizer

from tests.families import SMOLLM, make_checkpoint

NAME = "tiny"
CONTEXT, SLOTS, CHUNK = 256, 4, 16
FLAGS = [
    f"--served-model-name={NAME}",
    f"--max-model-len={CONTEXT}",
    f"--max-num-seqs={SLOTS}",
    f"--long-prefill-token-threshold={CHUNK}",
    # A random model would go on with white space for as long as a schema lets it.
    '--structured-outputs-config={"backend": "xgrammar", "disable_any_whitespace": true}',
]


def make_chat_model(folder):
    tokenizer = AutoTokenizer.from_pretrained(SMOLLM)
    tokenizer.save_pretrained(folder)
    return make_checkpoint(folder, vocab_size=len(tokenizer), max_position_embeddings=CONTEXT)
