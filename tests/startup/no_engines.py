"""Make every start of a vLLM engine fail. The quick tier does this in each of its processes."""

import sys
from importlib.machinery import PathFinder

MESSAGE = "The quick tier starts no engine. Put this test in a module that QUICK does not list."
# Every engine makes an EngineCore, whether it is offline or a server's, and in whichever process.
_MODULE = "vllm.v1.engine.core"


def forbid_engines():
    """vLLM is slow to import, so a process that has not imported it is changed when it does."""
    if _MODULE in sys.modules:
        _forbid(sys.modules[_MODULE])
    else:
        sys.meta_path.insert(0, _Finder())


def _forbid(module):
    def refuse(*args, **kwargs):
        raise AssertionError(MESSAGE)

    module.EngineCore.__init__ = refuse


class _Finder:
    """Imports the engine's module as usual, and then calls `_forbid` on it."""

    def find_spec(self, name, path, target=None):
        if name != _MODULE:
            return None
        spec = PathFinder.find_spec(name, path)
        execute = spec.loader.exec_module

        def exec_module(module):
            execute(module)
            _forbid(module)

        spec.loader.exec_module = exec_module
        return spec
