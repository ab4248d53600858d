import platform
import subprocess
import sys

import pytest

pytestmark = pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs glibc")

# The allocator's state belongs to the process, so each test has one of its own.
START = """
import gc, resource
from plait import heap

def resident():
    return int(open("/proc/self/statm").read().split()[1]) * resource.getpagesize() >> 20

def kept():
    "The MiB that stay resident of 200 that were used and freed."
    heap.trim()
    before = resident()
    blocks = [b"x" * (2 << 20) for _ in range(100)]
    del blocks
    return resident() - before
"""


def run(script):
    return list(map(int, subprocess.check_output([sys.executable, "-c", START + script], text=True).split()))


def test_the_heap_is_kept_while_a_function_with_a_large_donated_state_lives():
    before, during, after = run("""
import plait, torch
step, state = plait.jit(lambda state: state + 1, donate="state"), torch.zeros(32 << 20)
print(kept())
with torch.compiler.set_stance("force_eager"):
    state = step(state)
print(kept())
del step
gc.collect()
print(kept())
""")
    assert before < 70 and during > 150 and after < 70


def test_memory_that_was_paged_in_is_free_for_use_and_goes_with_its_owner():
    paged, used, after = run("""
owner, before = lambda: None, resident()
with heap.paging_in(owner, 256 << 20):
    pass
print(resident() - before)
blocks = [b"x" * (2 << 20) for _ in range(100)]
print(resident() - before)
del blocks, owner
print(resident() - before)
""")
    assert 250 < paged <= used < 270 and after < 20
