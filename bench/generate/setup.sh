#!/usr/bin/env bash
# Installs the peers under build/bench/. A step runs again if it was interrupted or if its inputs changed.
set -euo pipefail
here=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
root=$(cd "$here/../.." && pwd)
home=$root/build/bench
pip=("$home/venv/bin/python" -m pip --quiet --disable-pip-version-check)
llama_version=0.3.38

# step FUNCTION INPUTS
step() {
    local stamp=$home/$1.done key
    key=$(sha256sum <<<"$(declare -f "$1") $2")
    [[ -f $stamp && $(<"$stamp") == "$key" ]] && return
    echo "bench: ${1//_/ }"
    rm -f "$stamp"
    "$1"
    echo "$key" >"$stamp"
}

install_peers() {
    "$root/.venv/bin/python" -m venv "$home/venv"
    "${pip[@]}" install --no-compile -r "$here/requirements.txt"
}

install_openvino_exporter() {
    rm -rf "$home/exporter"
    "${pip[@]}" install --no-compile --no-deps --target "$home/exporter" -r "$here/requirements-exporter.txt"
}

# The source stays, because its checkpoint converter is not part of the wheel.
fetch_llama_cpp() {
    rm -rf "$home/llama-cpp-python"
    mkdir "$home/llama-cpp-python"
    cd "$home/llama-cpp-python"
    "${pip[@]}" download --no-deps --no-build-isolation --no-binary llama-cpp-python "llama-cpp-python==$llama_version"
    tar --extract --strip-components=1 --file ./*.tar.gz
    # The helper library of llama.cpp's command-line tools is slow to build and unused here.
    sed -i 's/set(LLAMA_BUILD_COMMON ON/set(LLAMA_BUILD_COMMON OFF/' CMakeLists.txt
}

# CMake and Ninja come from the project's own environment.
build_llama_cpp() {
    PATH=$root/.venv/bin:$PATH CMAKE_ARGS="-DGGML_NATIVE=ON -DLLAVA_BUILD=OFF" \
        "${pip[@]}" install --no-compile --no-deps --no-build-isolation --force-reinstall "$home/llama-cpp-python"
}

mkdir -p "$home"
step install_peers "$(<"$here/requirements.txt")"
step install_openvino_exporter "$(<"$here/requirements-exporter.txt")"
step fetch_llama_cpp "$llama_version"
# A native build belongs to one kind of CPU.
step build_llama_cpp "$llama_version $(grep -m1 -E '^(flags|Features)' /proc/cpuinfo)"
echo "$home/venv/bin/python" >&3
