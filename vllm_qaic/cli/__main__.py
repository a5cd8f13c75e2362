import sys

from vllm_qaic.cli import main

sys.exit(main())
