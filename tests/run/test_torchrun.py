"""Two torchrun agents, each in a network namespace of its own, joined by a virtual cable."""

import os
import shutil
import signal
import subprocess
import sys
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path

import pytest

from plait import run
from tests import tiny
from tests.run import task
from tests.run.processes import alive, descendants, wait_until

ADDRESSES = "10.77.0.1", "10.77.0.2"
# The reward holds the run at these steps, until the test has done its damage.
GATE = """
import pathlib, time
_early = early
def early(completion_ids, trainer_state, **kwargs):
    gate = pathlib.Path(__file__).with_name(f"gate-{trainer_state.global_step}")
    if gate.exists():
        gate.write_text("reached")
    while gate.exists():
        time.sleep(0.05)
    return _early(completion_ids, trainer_state)
"""


def ip(*words):
    subprocess.run(["ip", *words], check=True, capture_output=True)


@pytest.fixture
def nodes():
    names = [f"plait-{os.getpid()}-{i}" for i in range(2)]
    if not shutil.which("ip") or subprocess.run(["ip", "netns", "add", names[0]], capture_output=True).returncode:
        pytest.skip("needs iproute2, and the right to make network namespaces")
    with ExitStack() as stack:
        stack.callback(ip, "netns", "delete", names[0])
        ip("netns", "add", names[1])
        stack.callback(ip, "netns", "delete", names[1])
        ip("-n", names[0], "link", "add", "cable", "type", "veth", "peer", "name", "cable", "netns", names[1])
        for name, address in zip(names, ADDRESSES, strict=True):
            ip("-n", name, "address", "add", f"{address}/24", "dev", "cable")
            for link in "lo", "cable":
                ip("-n", name, "link", "set", link, "up")
        yield names


def agent(node, index, config, out, log):
    options = f"--nnodes 2 --nproc-per-node 1 --max-restarts 3 --rdzv-backend c10d --rdzv-endpoint {ADDRESSES[0]}:29400"
    options += f" --rdzv-id test --rdzv-conf read_timeout=600,is_host={int(index == 0)} --local-addr {ADDRESSES[index]}"
    command = ["ip", "netns", "exec", node, sys.executable, "-m", "torch.distributed.run", *options.split()]
    command += ["-m", "plait", "train", "--config", config, "--out", out]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "cable", "PYTHONUNBUFFERED": "1"}
    return subprocess.Popen(command, cwd=Path(__file__).parents[2], env=environment, stdout=log, stderr=log)


def test_two_agents_train_through_a_cut_link_and_a_killed_rank(nodes, uncompiled, tmp_path):
    options = task.write(tmp_path, tiny.save("qwen3", tmp_path / "base", intermediate_size=64))
    (tmp_path / "scoring.py").write_text(task.REWARDS + GATE)
    local = run.Settings(**options | {"steps": 7}, out=tmp_path / "local", dp=2, save_every=4, strict=True)
    run.train(replace(local, rank_timeout=8))

    out, log, gates = tmp_path / "out", tmp_path / "log", [tmp_path / f"gate-{step}" for step in (2, 6)]
    for gate in gates:
        gate.touch()
    seen = {}
    with log.open("w") as file:
        agents = [agent(node, i, local.out / "config.toml", out, file) for i, node in enumerate(nodes)]

    def until(condition):
        wait_until(lambda: condition() or any(each.poll() is not None for each in agents), 400)
        seen.update(descendants(agents[0].pid) | descendants(agents[1].pid))
        assert condition(), log.read_text()

    try:
        until(gates[0].read_text)
        ip("-n", nodes[1], "link", "set", "cable", "down")
        gates[0].unlink()
        until(lambda: "Recovering" in log.read_text())
        ip("-n", nodes[1], "link", "set", "cable", "up")
        until(gates[1].read_text)
        assert "rank 1 on" in log.read_text() and "All ranks still hold step 2" in log.read_text()

        (rank,) = [pid for pid, command in descendants(agents[1].pid).items() if "plait train" in command]
        os.kill(rank, signal.SIGKILL)
        gates[1].unlink()
        until(lambda: "Continuing from step 4" in log.read_text())
        assert [each.wait(400) for each in agents] == [0, 0], log.read_text()
        wait_until(lambda: not any(map(alive, seen)), 30)
    finally:
        for each in agents:
            for pid in [*descendants(each.pid), each.pid] if each.poll() is None else ():
                with suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
    assert task.results(out) == task.results(local.out)
