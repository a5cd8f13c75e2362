"""Keep the libraries that build and load a model out of the server's log."""

import contextlib
import logging
import warnings
from collections.abc import Iterator

from transformers.utils import logging as transformers_logging


@contextlib.contextmanager
def quiet_libraries() -> Iterator[None]:
    """Silence warnings, and transformers' log and progress bars.

    They are about weights that are never read and kernels that never run.
    """
    with contextlib.ExitStack() as stack:
        stack.enter_context(warnings.catch_warnings(action="ignore"))
        # Any other level is the user's own choice.
        if transformers_logging.get_verbosity() == logging.WARNING:
            transformers_logging.set_verbosity_error()
            stack.callback(transformers_logging.set_verbosity_warning)
        if transformers_logging.is_progress_bar_enabled():
            transformers_logging.disable_progress_bar()
            stack.callback(transformers_logging.enable_progress_bar)
        yield
