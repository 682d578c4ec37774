#!/usr/bin/env bash
# The tests' environment has PyTorch and FBGEMM. RocksDB is Debian's.
set -euo pipefail
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/../.." && pwd)
"$root/scripts/setup" test rocksdb
export PATH=$root/.venv/bin:$PATH
(cd "$root" && cmake --preset dev --log-level=WARNING >/dev/null)
cmake --build "$root/build/dev" --target beside_rocksdb gather_limit --parallel "$(nproc)"
echo "$root/.venv/bin/python" >&3
