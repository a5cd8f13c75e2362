"""The runtime's status codes, and how a call comes to give one."""

import enum
import functools
import sys


class QStatus(enum.Enum):
    """Not integers, so that a comparison with 0 fails."""

    QS_SUCCESS = 0
    QS_PERM = 1
    QS_AGAIN = 2
    QS_NOMEM = 3
    QS_BUSY = 4
    QS_NODEV = 5
    QS_INVAL = 6
    QS_NOSPC = 7
    QS_BADFD = 8
    QS_TIMEDOUT = 9
    QS_PROTOCOL = 10
    QS_UNSUPPORTED = 11
    QS_DATA_CRC_ERROR = 12
    QS_DEV_ERROR = 300
    QS_ERROR = 500


class Refused(RuntimeError):
    """Constructors raise this. Other calls log it and give its status."""

    def __init__(self, reason, status=QStatus.QS_INVAL):
        super().__init__(reason)
        self.status = status


def require(condition, reason, status=QStatus.QS_INVAL):
    if not condition:
        raise Refused(reason, status)


def gives_status_and_value(call):
    @functools.wraps(call)
    def checked(*args):
        try:
            return QStatus.QS_SUCCESS, call(*args)
        except Refused as refusal:
            print(f"[qaicrt] {refusal.status.name}: {refusal}", file=sys.stderr)
            return refusal.status, None

    return checked


def gives_status(call):
    checked = gives_status_and_value(call)
    return functools.wraps(call)(lambda *args: checked(*args)[0])
