#!/usr/bin/env bash
set -euo pipefail
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/../.." && pwd)
bash "$root/bench/fbgemm.sh"
echo "$root/.venv/bin/python" >&3
