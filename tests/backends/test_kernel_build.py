import os
from types import SimpleNamespace

import pytest

from vllm_qaic.backends.sim import kernels
from vllm_qaic.errors import ConfigError


@pytest.mark.parametrize("launcher", ["env", "nice -n 1", "env A='b c'"])
def test_cc_may_begin_with_a_launcher(launcher, monkeypatch):
    monkeypatch.setenv("CC", f"{launcher} cc")
    assert b"#define __OPTIMIZE__ 1" in kernels._macros(kernels.compiler())


def test_the_users_flags_win(monkeypatch):
    monkeypatch.setenv("CC", "env cc -O0 -std=gnu17")
    macros = kernels._macros(kernels.compiler())
    assert b"__OPTIMIZE__" not in macros and b"__STDC_VERSION__ 201710L" in macros


def test_cc_with_an_open_quote_is_named(monkeypatch):
    monkeypatch.setenv("CC", "'gcc")
    with pytest.raises(ConfigError, match="CC is not a command"):
        kernels.compiler()


def test_a_cache_on_a_noexec_mount_names_the_fix(monkeypatch):
    kernels.library()
    monkeypatch.setattr(os, "statvfs", lambda path: SimpleNamespace(f_flag=os.ST_NOEXEC))
    with pytest.raises(ConfigError, match=r"noexec.*VLLM_CACHE_ROOT"):
        kernels.library()
