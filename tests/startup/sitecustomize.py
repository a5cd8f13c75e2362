"""conftest.py puts this on the path of every Python that a test starts."""

import gc

# At Python's default, collecting takes a sixth of the time.
gc.set_threshold(200_000)
