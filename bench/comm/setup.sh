#!/usr/bin/env bash
# The peers are Debian's Open MPI and PyTorch's Gloo, both of which the tests have.
set -euo pipefail
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/../.." && pwd)
"$root/scripts/setup" test
"$root/.venv/bin/cmake" --build "$root/build/dev" --target beside_mpi --parallel "$(nproc)"
echo "$root/.venv/bin/python" >&3
