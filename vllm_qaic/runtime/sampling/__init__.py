"""Logits in, tokens and logprobs out: vLLM's sampling rules with no sort and no torch."""

from vllm_qaic.runtime.sampling.logprobs import TokenLogprobs
from vllm_qaic.runtime.sampling.sampler import Sampler, SampleResult
from vllm_qaic.runtime.sampling.state import SamplingState

__all__ = ["SampleResult", "Sampler", "SamplingState", "TokenLogprobs"]
