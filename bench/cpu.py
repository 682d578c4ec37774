"""What this machine's CPU is and has."""

import os
import re
from pathlib import Path


def _field(names: str) -> str:
    match = re.search(rf"^(?:{names})\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    return match[1] if match else ""


def has_flag(flag: str) -> bool:
    return flag in _field("flags|Features").split()


def has_bf16() -> bool:
    return has_flag("avx512_bf16") or has_flag("bf16")


def name() -> str:
    return _field("model name") or os.uname().machine


def physical_cores() -> int:
    """Of the CPUs that this process may use."""
    siblings = "/sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
    return len({Path(siblings.format(cpu)).read_text() for cpu in os.sched_getaffinity(0)})
