#!/usr/bin/env bash
# The peers are those of the collectives.
set -euo pipefail
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/../.." && pwd)
"$root/scripts/setup" test
"$root/.venv/bin/cmake" --build "$root/build/dev" --target experts_beside_mpi --parallel "$(nproc)"
echo "$root/.venv/bin/python" >&3
