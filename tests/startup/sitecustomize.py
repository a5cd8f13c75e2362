"""conftest.py puts this on the path of every Python that a test starts."""

import gc
import os

# At Python's default, collecting takes a sixth of the time.
gc.set_threshold(200_000)

if os.getenv("QUICK_TESTS"):
    from no_engines import forbid_engines

    forbid_engines()
