"""Runs clang-tidy on each C++ source once, in parallel: `python scripts/tidy.py BUILD_FOLDER`."""

import json
import os
import platform
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
WIDEST_PATHS = ("-march=alderlake", "-march=cooperlake")


def chosen_commands(build: Path) -> list[dict[str, str]]:
    """Kernels are compiled for every instruction set. One covers them all, but for the headers that differ."""

    def wanted(entry: dict[str, str]) -> bool:
        if "protocol_tests.dir" in entry["command"]:  # Its other files are in other programs too.
            return Path(entry["file"]).name == "generic_backend.cpp"
        if "plait_cuda.dir" in entry["command"]:  # The stand-in has the same sources, without nvcc.
            return False
        if Path(entry["file"]).name.startswith("cmake_pch"):
            return False
        if "-DPLAIT_ISA=" not in entry["command"]:
            return "nanobind-static.dir" not in entry["command"]
        return "-DPLAIT_ISA=generic " in entry["command"]

    commands = list(filter(wanted, json.loads((build / "compile_commands.json").read_text())))
    for entry in commands:  # Clang cannot read GCC's precompiled headers.
        entry["command"] = re.sub(r"-include \S+cmake_pch\S+", "", entry["command"])
    if platform.machine() == "x86_64":  # Whether or not this machine builds those paths.
        (sample,) = (entry for entry in commands if entry["file"].endswith("matmul/quantize_inputs.cpp"))
        commands += [sample | {"command": f"{sample['command']} {flags}"} for flags in WIDEST_PATHS]
    unbuilt = [str(ROOT / "examples/generate.cpp")]
    return commands + [
        {"directory": str(ROOT), "file": file, "command": f"c++ -std=c++20 -Isrc -c {file}"} for file in unbuilt
    ]


def main() -> int:
    build = Path(sys.argv[1])
    commands = chosen_commands(build)
    (build / "tidy").mkdir(exist_ok=True)
    (build / "tidy/compile_commands.json").write_text(json.dumps(commands))

    def passes(file: str) -> bool:
        run = subprocess.run(["clang-tidy", "--quiet", "-p", build / "tidy", file], capture_output=True, text=True)
        if run.returncode != 0:
            print(run.stdout or run.stderr, flush=True)
        return run.returncode == 0

    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        outcomes = list(pool.map(passes, sorted({entry["file"] for entry in commands})))
    print(f"clang-tidy: {sum(outcomes)} of {len(outcomes)} files are clean")
    return 0 if all(outcomes) else 1


if __name__ == "__main__":
    sys.exit(main())
