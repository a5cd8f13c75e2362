"""Logits in, tokens and logprobs out: vLLM's sampling rules with no sort and no torch."""

from vllm_qaic.sampling.logprobs import TokenLogprobs
from vllm_qaic.sampling.sampler import Sampler, SampleResult
from vllm_qaic.sampling.state import SamplingState

__all__ = ["SampleResult", "Sampler", "SamplingState", "TokenLogprobs"]
