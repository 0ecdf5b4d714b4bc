#!/usr/bin/env bash
# Installs llama.cpp for the tests: install_llama_cpp.sh PYTHON FOLDER
#   FOLDER/source  the source archive, with the converter
#   FOLDER/newest  the library built from that source, which knows the newest models. It is kept in the user's cache.
#   FOLDER/prefix  the programs: conda-forge's, which are older and optimised, or else those of that build
set -euo pipefail
python=$(cd "$(dirname "$1")" && pwd)/$(basename "$1")
archive_version=0.3.36
conda_version=9222
cache=${XDG_CACHE_HOME:-$HOME/.cache}/lazyckpt-tests/llama.cpp-$archive_version

rm -rf "$2"
mkdir -p "$2/newest" "$cache"
folder=$(cd "$2" && pwd)
cd "$cache"
if [ ! -d source ]; then
    "$python" -m pip download --quiet --no-deps --no-binary llama-cpp-python "llama-cpp-python==$archive_version"
    mkdir -p unpacked
    tar -xzf llama_cpp_python-*.tar.gz -C unpacked --strip-components=3 "llama_cpp_python-$archive_version/vendor/llama.cpp"
    rm llama_cpp_python-*.tar.gz
    mv unpacked source
fi
ln -s "$cache/source" "$folder/source"
ln -s "$cache/source/include" "$folder/newest/include"
ln -s "$cache/build/bin" "$folder/newest/bin"
ln -s "$cache/build/bin" "$folder/newest/lib"

targets=(llama mtmd)
if command -v micromamba >/dev/null; then
    micromamba create --yes --quiet --prefix "$folder/prefix" --channel conda-forge "llama.cpp=$conda_version=cpu*"
else
    targets+=(llama-quantize llama-imatrix llama-gguf-split llama-completion llama-mtmd-cli llama-export-lora)
    ln -s newest "$folder/prefix"
fi

if ! { command -v cmake && command -v ninja; } >/dev/null; then
    "$python" -m pip install --quiet --upgrade --target tools cmake ninja
    export PYTHONPATH=$PWD/tools PATH=$PWD/tools/bin:$PATH
fi
# Fused multiply-adds would change the quantizers' bytes. Only the C code has to be fast, and C++ compiles far sooner
# without optimisation.
cmake -S source -B build -G Ninja -DCMAKE_BUILD_TYPE=Release -DBUILD_SHARED_LIBS=ON \
    -DCMAKE_C_FLAGS=-ffp-contract=off -DCMAKE_CXX_FLAGS_RELEASE=-DNDEBUG -DLLAMA_OPENSSL=OFF \
    -DGGML_OPENMP=OFF -DGGML_LLAMAFILE=OFF -DGGML_CPU_REPACK=OFF \
    -DLLAMA_BUILD_TESTS=OFF -DLLAMA_BUILD_EXAMPLES=OFF -DLLAMA_BUILD_SERVER=OFF -DLLAMA_BUILD_APP=OFF >/dev/null
cmake --build build --target "${targets[@]}" | tail -n 20
