"""The processes that decode images."""

import os
import signal
import subprocess
import sys
from contextlib import suppress

KILLED = """
import os, signal, numpy as np
from masking_fast.data.pipeline import in_workers

for batch in in_workers(np.zeros, [[512, 512]] * 256, 2):  # each batch is more than a pipe holds
    os.kill(os.getpid(), signal.SIGKILL)
"""


def test_they_end_with_a_run_that_is_killed():
    run = subprocess.Popen([sys.executable, "-c", KILLED], stdout=subprocess.PIPE, start_new_session=True)
    try:
        run.communicate(timeout=60)  # Workers hold this pipe open, as they do the ranks' sockets.
    finally:
        with suppress(ProcessLookupError):
            os.killpg(run.pid, signal.SIGKILL)
    assert run.returncode == -signal.SIGKILL
