"""Train a small EAGLE-3 head on a model's own text: python -m benchmarks.train_head FOLDER"""

import argparse
import itertools
import time
from collections import Counter
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch.nn.functional import cross_entropy
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.models.llama.modeling_llama import LlamaDecoderLayer, LlamaRMSNorm

from benchmarks.engine import MODEL, RANDOM, SamplingParams, start

# None of these is in the prompts on which `benchmarks.features` measures the head.
TOPICS = """rivers chess bread volcanoes sleep trains bees money music glass deserts vaccines rain
    libraries robots tea bridges whales football gardens electricity maps cheese schools forests
    clocks painting bicycles stars recycling farming languages islands cameras dogs computers
    medicine winter cities friendship""".split()  # noqa: SIM905
FORMS = (
    "Explain {} to a child.",
    "Write a short story about {}.",
    "What is the history of {}?",
    "Give me five facts about {}.",
    "Why do people care about {}?",
    "Write an email to a friend about {}.",
    "What are the good and bad sides of {}?",
    "How can I learn more about {}?",
)
DRAFT_VOCAB = 4096


class Head(torch.nn.Module):
    """EAGLE-3's one layer, with the names of its authors' checkpoints."""

    def __init__(self, config, rotary):
        super().__init__()
        width = config.hidden_size
        self.rotary = rotary
        self.fc = torch.nn.Linear(3 * width, width, bias=False)
        self.midlayer = layer = LlamaDecoderLayer(config, 0)
        layer.hidden_norm = LlamaRMSNorm(width, config.rms_norm_eps)
        for name in ("q_proj", "k_proj", "v_proj"):
            outputs = getattr(layer.self_attn, name).out_features
            setattr(layer.self_attn, name, torch.nn.Linear(2 * width, outputs, bias=False))
        self.norm = LlamaRMSNorm(width, config.rms_norm_eps)
        self.lm_head = torch.nn.Linear(width, config.draft_vocab_size, bias=False)

    def forward(self, embeds, states):
        """The layer's output, which is the state for the next draft."""
        layer = self.midlayer
        joined = torch.cat([layer.input_layernorm(embeds), layer.hidden_norm(states)], -1)
        rope = self.rotary(states, torch.arange(states.shape[1])[None])
        states = states + layer.self_attn(joined, rope, None)[0]
        return states + layer.mlp(layer.post_attention_layernorm(states))


def own_texts(count):
    """The model's answers: the tokens of each chat, and the length of its prompt."""
    questions = [form.format(topic) for topic, form in itertools.product(TOPICS, FORMS)]
    chats = [[{"role": "user", "content": q}] for q in RANDOM.choice(questions, count).tolist()]
    llm = start(max_model_len=256, max_num_seqs=32)
    results = llm.chat(chats, SamplingParams(temperature=0.5, max_tokens=128), use_tqdm=False)
    llm.llm_engine.engine_core.shutdown()
    return [
        ([*r.prompt_token_ids, *r.outputs[0].token_ids], len(r.prompt_token_ids)) for r in results
    ]


@torch.no_grad()
def example(target, tokens, prompt_length, rows):
    """The head's inputs for a chat, and the target's probabilities of the answer's tokens."""
    ids = torch.tensor([tokens])
    states = target.model(ids, output_hidden_states=True).hidden_states
    count = target.config.num_hidden_layers
    given = torch.cat([states[layer][:, :-1] for layer in (2, count // 2, count - 3)], -1)
    wanted = (states[-1][0, prompt_length:] @ rows.T).mul(2).softmax(-1)
    return states[0][:, 1:], given, wanted.half()


def train(head, examples, seconds):
    """Teach it first drafts from the target's states, and second drafts from its own."""
    optimiser = torch.optim.AdamW(head.parameters(), betas=(0.9, 0.95), fused=True)
    started = time.monotonic()
    while (done := (time.monotonic() - started) / seconds) < 1:
        optimiser.param_groups[0]["lr"] = 1e-3 * min(done * 20, 1 - done)
        embeds, given, wanted = examples[RANDOM.integers(len(examples))]
        first = head(embeds, head.fc(given))
        second = head(embeds[:, 1:], first[:, :-1])
        losses = [
            cross_entropy(head.lm_head(head.norm(output[0, -len(wanted) :])), wanted.float())
            for output in (first, second)
        ]
        (losses[0] + losses[1] / 2).backward()
        torch.nn.utils.clip_grad_norm_(head.parameters(), 1)
        optimiser.step()
        optimiser.zero_grad()


def main():
    """Generate, train and save."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--chats", type=int, default=256)
    parser.add_argument("--minutes", type=float, default=3, help="of training")
    args = parser.parse_args()

    texts = own_texts(args.chats)
    target = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).requires_grad_(False)
    # The tokens that it used, and then the tokenizer's first, which are its commonest.
    used = Counter(token for tokens, _ in texts for token in tokens)
    ranked = dict.fromkeys([*dict(used.most_common()), *range(target.config.vocab_size)])
    ids = torch.tensor(sorted(itertools.islice(ranked, DRAFT_VOCAB)))
    rows = target.lm_head.weight[ids]
    examples = [example(target, *text, rows) for text in texts]

    changes = dict(num_hidden_layers=1, tie_word_embeddings=False, attn_implementation="sdpa")
    config = AutoConfig.from_pretrained(MODEL, **changes)
    config.draft_vocab_size = DRAFT_VOCAB
    torch.manual_seed(0)
    head = Head(config, target.model.rotary_emb)
    head.lm_head.weight.requires_grad_(False).copy_(rows)
    # The target's layers differ a hundredfold in size. The scales are folded into `fc` below.
    scales = torch.cat([given[0, 1:] for _, given, _ in examples[:16]]).std(0)
    train(head, [(e, (g / scales), w) for e, g, w in examples], 60 * args.minutes)
    head.fc.weight.data /= scales

    config.save_pretrained(args.folder)
    offsets = {"d2t": ids - torch.arange(DRAFT_VOCAB)}
    save_file(head.state_dict() | offsets, args.folder / "model.safetensors")


if __name__ == "__main__":
    main()
