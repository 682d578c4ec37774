#!/usr/bin/env bash
# The tests' environment has the peers.
set -euo pipefail
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/../.." && pwd)
"$root/scripts/setup" test
echo "$root/.venv/bin/python" >&3
