"""Runs the vllm-qaic command as `python -m vllm_qaic.cli`."""

import sys

from vllm_qaic.cli import main

sys.exit(main())
