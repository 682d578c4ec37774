#!/usr/bin/env bash
# Installs the load generator, and builds llama.cpp's server for this CPU, under build/bench/serve/. Given the names of
# llama.cpp's other programs, it builds those instead.
set -euo pipefail
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/../.." && pwd)
home=$root/build/bench/serve
source "$root/bench/steps.sh"

# guidellm and llama.cpp's converter both need PyTorch and transformers, which they borrow from the project's tests.
install_guidellm() {
    "$root/scripts/setup" test
    "$root/.venv/bin/python" -m venv --clear "$home/venv"
    local packages='import sysconfig; print(sysconfig.get_path("purelib"))'
    ("$root/.venv/bin/python" -c "$packages" && echo "$root/python") >"$("$home/venv/bin/python" -c "$packages")/project.pth"
    "${pip[@]}" install --no-compile guidellm==0.8.1
}

configure_llama_cpp() {
    cmake -S "$home/llama-cpp-python/vendor/llama.cpp" -B "$home/llama.cpp" -G Ninja --fresh --log-level=WARNING \
        -DCMAKE_BUILD_TYPE=Release -DGGML_NATIVE=ON -DLLAMA_OPENSSL=OFF -DLLAMA_USE_PREBUILT_UI=OFF \
        -DLLAMA_BUILD_TESTS=OFF -DLLAMA_BUILD_EXAMPLES=OFF
}

export PATH=$root/.venv/bin:$PATH
step install_guidellm ""
step fetch_llama_cpp "$llama_version"
step configure_llama_cpp "$llama_version $this_cpu"
cmake --build "$home/llama.cpp" --target "${@:-llama-server}" --parallel "$(nproc)"
echo "$root/.venv/bin/python" >&3
