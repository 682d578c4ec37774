#!/usr/bin/env bash
# The operators run inside PyTorch, so they share their peer's environment: that of the tests.
set -euo pipefail
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/../.." && pwd)
"$root/scripts/setup" test
echo "$root/.venv/bin/python" >&3
