import contextlib

import pytest

from tests.telemetry.support import SentryReceiver


@pytest.fixture
def sentry():
    with contextlib.closing(SentryReceiver()) as receiver:
        yield receiver
