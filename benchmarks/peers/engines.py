"""Each engine at its best. This file runs in the engine's own environment, and takes JSON lines.

`generate` gives each prompt exactly `count` tokens, and returns when the requests got their first
and their last. `logprobs` has a row for each token.
"""

import itertools
import json
import os
import sys
from importlib.metadata import version
from pathlib import Path
from time import monotonic
from types import SimpleNamespace

import numpy as np

CONTEXT = 1280
SLOTS = 16
CORES = len(os.sched_getaffinity(0))
# Without these instructions, bfloat16 is slower than float32.
DTYPE = "bfloat16" if "_bf16" in Path("/proc/cpuinfo").read_text() else "float32"
VLLM_CPU_ENVIRON = dict(VLLM_CPU_KVCACHE_SPACE="2", VLLM_CPU_NUM_OF_RESERVED_CPU="0")


class Vllm:
    """An engine behind vLLM's offline API."""

    def __init__(self, model, **settings):
        from vllm import LLM

        settings |= dict(max_logprobs=-1, disable_log_stats=False)
        self.llm = LLM(model, max_model_len=CONTEXT, max_num_seqs=SLOTS, **settings)

    def _run(self, prompts, **settings):
        from vllm import SamplingParams

        params = SamplingParams(ignore_eos=True, detokenize=False, **settings)
        return self.llm.generate([{"prompt_token_ids": p} for p in prompts], params, use_tqdm=False)

    def generate(self, prompts, count, top_p):
        """The time of each request's first token, and of its last."""
        results = self._run(prompts, max_tokens=count, temperature=float(top_p < 1), top_p=top_p)
        stats = [result.metrics for result in results]
        return [s.first_token_ts for s in stats], [s.last_token_ts for s in stats]

    def logprobs(self, tokens):
        """The logprobs after each token, [tokens, vocabulary]."""
        (result,) = self._run([[*tokens, 0]], max_tokens=1, prompt_logprobs=-1, flat_logprobs=True)
        flat = result.prompt_logprobs
        rows = np.zeros((len(tokens), max(flat.token_ids) + 1), np.float32)
        for row, start, stop in zip(
            rows, flat.start_indices[1:], flat.end_indices[1:], strict=True
        ):
            row[flat.token_ids[start:stop]] = flat.logprobs[start:stop]
        return rows


class Plugin(Vllm):
    """vllm-qaic on its simulator."""

    package = "vllm-qaic"
    form = "refined MXFP6, MXINT8 KV"

    def __init__(self, model):
        refine = {"override_qaic_config": {"mxfp6_refine": True}}
        formats = dict(quantization="mxfp6", kv_cache_dtype="mxint8", additional_config=refine)
        super().__init__(model, **formats)


class VllmCpu(Vllm):
    """vLLM's own CPU back end."""

    package = "vllm-cpu"
    form = DTYPE

    def __init__(self, model):
        os.environ.update(VLLM_CPU_ENVIRON)
        super().__init__(model, dtype=DTYPE)


class Transformers:
    """Plain `generate` in transformers, on one static batch."""

    package = "transformers"
    form = DTYPE

    def __init__(self, model):
        import torch
        from transformers import AutoModelForCausalLM

        self.tensor = torch.tensor
        self.lm = AutoModelForCausalLM.from_pretrained(model, dtype=DTYPE).requires_grad_(False)

    def generate(self, prompts, count, top_p):
        """The time of the batch's first token, and of its last."""
        ids = self.tensor(prompts)
        drawn = dict(do_sample=True, top_p=top_p, top_k=0) if top_p < 1 else {}
        limits = dict(min_new_tokens=count, max_new_tokens=count)
        times = []
        clock = SimpleNamespace(put=lambda _: times.append(monotonic()), end=lambda: None)
        self.lm.generate(ids, attention_mask=ids >= 0, streamer=clock, **limits, **drawn)
        # A streamer is given the prompt first.
        return times[1], times[-1]

    def logprobs(self, tokens):
        """The logits after each token, which the caller normalises."""
        return self.lm(self.tensor([tokens])).logits[0].float().numpy()


class GenAi:
    """ONNX Runtime GenAI, with 4-bit weights."""

    package = "onnxruntime-genai"
    form = "int4"

    def __init__(self, model):
        import onnxruntime_genai

        self.api = onnxruntime_genai
        self.model = self.api.Model(model)

    def _start(self, prompts, count, **search):
        params = self.api.GeneratorParams(self.model)
        length = len(prompts[0]) + count
        params.set_search_options(
            max_length=length, min_length=length, batch_size=len(prompts), **search
        )
        generator = self.api.Generator(self.model, params)
        generator.append_tokens(np.array(prompts, np.int32))
        return generator

    def generate(self, prompts, count, top_p):
        """The time of the batch's first token, and of its last."""
        drawn = dict(do_sample=True, top_p=top_p, top_k=0, temperature=1.0) if top_p < 1 else {}
        generator = self._start(prompts, count, **drawn)
        times = []
        for _ in range(count):
            generator.generate_next_token()
            times.append(monotonic())
        return times[0], times[-1]

    def logprobs(self, tokens):
        """The logits after each token, which the caller normalises."""
        return self._start([tokens], 1).get_output("logits")[0]


class OpenVino:
    """OpenVINO GenAI's continuous batching, with 8-bit weights."""

    package = "openvino-genai"
    form = "int8"

    def __init__(self, model):
        import openvino
        import openvino_genai

        self.path, self.api, self.tensor = model, openvino_genai, openvino.Tensor
        scheduler = self.api.SchedulerConfig()
        scheduler.cache_size, scheduler.max_num_seqs = 1, SLOTS
        self.pipeline = self.api.ContinuousBatchingPipeline(model, scheduler, "CPU")
        self.numbers = itertools.count()

    def generate(self, prompts, count, top_p):
        """The time of each request's first token, and of its last."""
        drawn = dict(do_sample=True, top_p=top_p) if top_p < 1 else {}
        config = self.api.GenerationConfig(max_new_tokens=count, ignore_eos=True, **drawn)
        handles = [
            self.pipeline.add_request(next(self.numbers), self.tensor(np.array([prompt])), config)
            for prompt in prompts
        ]
        firsts, lasts = {}, {}
        while self.pipeline.has_non_finished_requests():
            self.pipeline.step()
            for row, handle in enumerate(handles):
                while handle.can_read():
                    if any(output.generated_ids for output in handle.read().values()):
                        lasts[row] = monotonic()
                        firsts.setdefault(row, lasts[row])
        return [*firsts.values()], [*lasts.values()]

    def logprobs(self, tokens):
        """The logits after each token, from the same model on OpenVINO's runtime."""
        import torch
        from optimum.intel import OVModelForCausalLM

        ids = torch.tensor([tokens])
        return (
            OVModelForCausalLM.from_pretrained(self.path)(ids, torch.ones_like(ids))
            .logits[0]
            .numpy()
        )


class LlamaCpp:
    """llama.cpp through its C API, with 8-bit weights."""

    package = "llama-cpp-python"
    form = "Q8_0"

    def __init__(self, model):
        import llama_cpp

        api = llama_cpp
        self.api = api
        api.llama_backend_init()
        self.model = api.llama_model_load_from_file(
            model.encode(), api.llama_model_default_params()
        )
        params = api.llama_context_default_params()
        params.n_ctx = CONTEXT * SLOTS
        params.n_seq_max = SLOTS
        params.n_batch = CONTEXT
        params.n_threads = CORES
        params.n_threads_batch = CORES
        self.context = api.llama_init_from_model(self.model, params)
        self.batch = api.llama_batch_init(CONTEXT, 0, 1)

    def _decode(self, entries):
        """Each is a token, its position, its sequence, and whether it needs logits."""
        batch = self.batch
        batch.n_tokens = len(entries)
        for at, entry in enumerate(entries):
            batch.token[at], batch.pos[at], batch.seq_id[at][0], batch.logits[at] = entry
            batch.n_seq_id[at] = 1
        if self.api.llama_decode(self.context, batch):
            raise RuntimeError("llama_decode failed")

    def _sampler(self, top_p):
        api = self.api
        if top_p == 1:
            return api.llama_sampler_init_greedy()
        chain = api.llama_sampler_chain_init(api.llama_sampler_chain_default_params())
        api.llama_sampler_chain_add(chain, api.llama_sampler_init_top_p(top_p, 1))
        api.llama_sampler_chain_add(chain, api.llama_sampler_init_dist(0))
        return chain

    def generate(self, prompts, count, top_p):
        """The time of each request's first token, and of the batch's last."""
        api = self.api
        sampler = self._sampler(top_p)
        length = len(prompts[0])
        api.llama_memory_clear(api.llama_get_memory(self.context), False)
        tokens = []
        firsts = []
        for row, prompt in enumerate(prompts):
            self._decode([(token, at, row, at == length - 1) for at, token in enumerate(prompt)])
            tokens.append(api.llama_sampler_sample(sampler, self.context, -1))
            firsts.append(monotonic())
        for at in range(length, length + count - 1):
            self._decode([(token, at, row, True) for row, token in enumerate(tokens)])
            rows = range(len(tokens))
            tokens = [api.llama_sampler_sample(sampler, self.context, row) for row in rows]
        api.llama_sampler_free(sampler)
        return firsts, monotonic()

    def logprobs(self, tokens):
        """The logits after each token, which the caller normalises."""
        api = self.api
        api.llama_memory_clear(api.llama_get_memory(self.context), False)
        self._decode([(token, at, 0, True) for at, token in enumerate(tokens)])
        width = api.llama_vocab_n_tokens(api.llama_model_get_vocab(self.model))
        return np.ctypeslib.as_array(api.llama_get_logits(self.context), (len(tokens), width))


ENGINES = {
    "vllm-qaic": Plugin,
    "llama.cpp": LlamaCpp,
    "vllm-cpu": VllmCpu,
    "openvino-genai": OpenVino,
    "onnxruntime-genai": GenAi,
    "transformers": Transformers,
}


def main():
    """Load the engine that the command line names, and answer each line of stdin.

    A reply has the seconds to the mean first token, to the mean last, and to the end.
    """
    # Engines print as they please, so the replies get a descriptor of their own.
    replies = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    engine = ENGINES[sys.argv[1]](sys.argv[2])
    print(json.dumps(f"{version(engine.package)}, {engine.form}"), file=replies)
    for request in map(json.loads, sys.stdin):
        started = monotonic()
        moments = ()
        if "file" in request:
            np.save(request["file"], engine.logprobs(request["tokens"]))
        else:
            moments = engine.generate(**request)
        print(json.dumps([np.mean(at) - started for at in (*moments, monotonic())]), file=replies)


if __name__ == "__main__":
    main()
