#!/usr/bin/env bash
# FBGEMM runs inside the tests' PyTorch, from a folder of its own. RocksDB is Debian's.
set -euo pipefail
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/../.." && pwd)
"$root/scripts/setup" test rocksdb
fbgemm=$root/build/bench/fbgemm
if [[ ! -d $fbgemm ]]; then
  "$root/.venv/bin/python" -m pip install --quiet --disable-pip-version-check --no-deps --upgrade \
    --target "$fbgemm.partial" fbgemm-gpu-cpu==1.8.0
  mv "$fbgemm.partial" "$fbgemm"
fi
export PATH=$root/.venv/bin:$PATH
(cd "$root" && cmake --preset dev --log-level=WARNING >/dev/null)
cmake --build "$root/build/dev" --target beside_rocksdb gather_limit --parallel "$(nproc)"
echo "$root/.venv/bin/python" >&3
