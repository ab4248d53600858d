"""Watching the processes that a test has started."""

import subprocess
import time


def alive(pid):
    state = subprocess.run(["ps", "-o", "stat=", "-p", str(pid)], capture_output=True, text=True).stdout.strip()
    return bool(state) and not state.startswith("Z")


def descendants(pid):
    rows = [
        line.split(None, 2)
        for line in subprocess.check_output(["ps", "-eww", "-o", "pid=,ppid=,args="], text=True).splitlines()
    ]
    found = {pid: ""}
    for _ in range(5):
        found |= {int(child): command for child, parent, command in rows if int(parent) in found}
    del found[pid]
    return {child: command for child, command in found.items() if alive(child)}


def wait_until(condition, seconds=600):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.05)
