#!/usr/bin/env bash
# Adds llama.cpp's quantiser and benchmark to the build that the server's benchmark makes.
set -euo pipefail
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/../.." && pwd)
bash "$root/bench/serve/setup.sh" llama-bench llama-quantize
