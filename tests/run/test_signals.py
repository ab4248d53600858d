import signal
import threading
from concurrent.futures import Future

import pytest

from plait.run.reward_pool import answer_of
from plait.run.signals import Signals, Stopped


def test_a_signal_that_another_thread_takes_ends_the_wait_for_a_reward():
    future = Future()
    rescue = threading.Timer(30, future.set_result, [None])
    with pytest.raises(Stopped), Signals(lambda: None):
        rescue.start()
        threading.Timer(0.3, lambda: signal.pthread_kill(threading.get_ident(), signal.SIGTERM)).start()
        answer_of(future)
    rescue.cancel()
    assert not future.done()
