"""`parent_death_signal.py PARENT_PID SIGNAL COMMAND...` execs COMMAND, which receives SIGNAL when its parent dies.

It runs as a script and imports only the standard library. The signal is delivered on Linux only.
"""

import ctypes
import os
import signal
import sys

PR_SET_PDEATHSIG = 1

if __name__ == "__main__":
    parent_pid, death_signal, *command = sys.argv[1:]
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, int(death_signal))
    # The child is in a background process group, which a terminal may otherwise stop when it writes a log line.
    signal.signal(signal.SIGTTOU, signal.SIG_IGN)
    # If the parent died before the prctl call, no signal will arrive, so the command must not start.
    if os.getppid() == int(parent_pid):
        os.execv(command[0], command)
