#!/usr/bin/env bash
# Uses the llama.cpp that the server's benchmark builds. Its Python binding runs from the source folder.
set -euo pipefail
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/../.." && pwd)
bash "$root/bench/serve/setup.sh" llama-bench llama-imatrix llama-quantize 3>/dev/null
python=$root/build/bench/serve/venv/bin/python
"$python" -m pip --quiet --disable-pip-version-check install diskcache
echo "$python" >&3
