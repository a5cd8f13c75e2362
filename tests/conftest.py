import os

# Set before vLLM is imported, and inherited by every process that a test starts.
os.environ.update(VLLM_NO_USAGE_STATS="1", VLLM_HOST_IP="127.0.0.1", HF_HUB_DISABLE_TELEMETRY="1")
