#!/usr/bin/env bash
# FBGEMM runs inside the tests' PyTorch, from a folder of its own.
set -euo pipefail
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
"$root/scripts/setup" test
fbgemm=$root/build/bench/fbgemm
[[ -d $fbgemm ]] && exit
"$root/.venv/bin/python" -m pip install --quiet --disable-pip-version-check --no-deps --upgrade \
  --target "$fbgemm.partial" fbgemm-gpu-cpu==1.8.0
mv "$fbgemm.partial" "$fbgemm"
