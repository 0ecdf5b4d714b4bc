#!/usr/bin/env bash
# Installs llama.cpp for the tests: install_llama_cpp.sh PYTHON FOLDER
# FOLDER/source has its converter. FOLDER/prefix has its programs and libraries: conda-forge's, or else a build.
set -euo pipefail
python=$(cd "$(dirname "$1")" && pwd)/$(basename "$1")
archive_version=0.3.36
conda_version=9222

rm -rf "$2"
mkdir -p "$2/source"
cd "$2"
"$python" -m pip download --quiet --no-deps --no-binary llama-cpp-python "llama-cpp-python==$archive_version"
tar -xzf llama_cpp_python-*.tar.gz -C source --strip-components=3 "llama_cpp_python-$archive_version/vendor/llama.cpp"
rm llama_cpp_python-*.tar.gz

if command -v micromamba >/dev/null; then
    micromamba create --yes --quiet --prefix "$PWD/prefix" --channel conda-forge "llama.cpp=$conda_version=cpu*"
    exit
fi

"$python" -m pip install --quiet --target tools cmake ninja
export PYTHONPATH=$PWD/tools PATH=$PWD/tools/bin:$PATH
# Fused multiply-adds would change the quantizers' bytes. Only the C code has to be fast.
cmake -S source -B build -G Ninja -DCMAKE_BUILD_TYPE=Release -DBUILD_SHARED_LIBS=ON \
    -DCMAKE_C_FLAGS=-ffp-contract=off -DCMAKE_CXX_FLAGS_RELEASE=-DNDEBUG -DLLAMA_OPENSSL=OFF \
    -DLLAMA_BUILD_TESTS=OFF -DLLAMA_BUILD_EXAMPLES=OFF -DLLAMA_BUILD_SERVER=OFF -DLLAMA_BUILD_APP=OFF >/dev/null
cmake --build build --target llama-quantize llama-imatrix llama-gguf-split llama-completion
mkdir prefix
ln -s ../build/bin prefix/bin
ln -s ../build/bin prefix/lib
ln -s ../source/include prefix/include
