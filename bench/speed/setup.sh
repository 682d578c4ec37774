#!/usr/bin/env bash
# Uses the llama.cpp that the server's benchmark builds. Any other peer is given by its path.
set -euo pipefail
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/../.." && pwd)
bash "$root/bench/serve/setup.sh" llama-bench llama-batched-bench llama-quantize
