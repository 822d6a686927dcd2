import ctypes
import os
import subprocess
import sys

import pytest

from jaxtrain.core.allocator import has_nvidia_driver
from tests.support import tiny

SCRIPT = """
from pathlib import Path
from jaxtrain.core.allocator import release_free_memory, tune_allocator

tune_allocator()
for least in (2**30, 2**26):
    freed = b"x" * 2**27
    del freed
    release_free_memory(least)
    print(Path("/proc/self/statm").read_text().split()[1])
"""


@pytest.mark.skipif(not hasattr(ctypes.CDLL(None), "mallinfo2"), reason="needs glibc 2.33")
@pytest.mark.skipif(has_nvidia_driver(), reason="the allocator is then left as it is")
def test_freed_memory_is_handed_back_only_if_there_is_enough_of_it():
    env = {k: v for k, v in os.environ.items() if not k.startswith(("LD_PRELOAD", "MALLOC_"))}
    output = subprocess.check_output([sys.executable, "-c", SCRIPT], env=env, cwd=tiny.ROOT)
    kept, released = (int(pages) * os.sysconf("SC_PAGE_SIZE") for pages in output.split())
    assert kept - released > 2**26
