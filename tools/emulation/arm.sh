#!/usr/bin/env bash
# Sets up Python for 64-bit Arm Linux under QEMU: arm.sh PYTHON FOLDER
#   FOLDER/python  starts it
#   FOLDER/root    Debian's arm64 packages, unpacked
#   FOLDER/site    the wheels
source "$(dirname "$0")/common.sh"

need_program qemu-aarch64-static qemu-user-static
if [ ! -d "$folder/root" ]; then
    # With lists of its own and nothing installed, apt fetches every library, and leaves this machine as it is.
    mkdir -p "$folder"/apt/{lists,archives}/partial
    touch "$folder/apt/status"
    apt=(apt-get -qq -oAPT::Architecture=arm64 -oAPT::Architectures=arm64 -oAPT::Sandbox::User="$(id -un)"
        -oDir::Cache="$folder/apt" -oDir::State::Lists="$folder/apt/lists" -oDir::State::status="$folder/apt/status")
    "${apt[@]}" update
    "${apt[@]}" install --yes --download-only --no-install-recommends python3 libstdc++6 libgomp1
    for package in "$folder"/apt/archives/*.deb; do
        dpkg-deb --extract "$package" "$folder/apt/root"
    done
    [ -e "$folder/apt/root/lib" ] || ln -s usr/lib "$folder/apt/root/lib"
    mv "$folder/apt/root" "$folder/root"
    rm -rf "$folder/apt"
fi
version=$(readlink "$folder/root/usr/bin/python3")
install_wheels "$folder/site" "${version#python}" manylinux_2_28_aarch64 manylinux_2_27_aarch64 manylinux2014_aarch64
mkdir -p "$folder/root/usr/lib/python3/dist-packages"
echo "$folder/site" >"$folder/root/usr/lib/python3/dist-packages/wheels.pth"
# LLVM reads the processor from this file, and QEMU looks for every file in its root first.
mkdir -p "$folder/root/proc"
printf '%s\t: %s\n' processor 0 Features "fp asimd aes pmull sha1 sha2 crc32 atomics fphp asimdhp asimddp" \
    "CPU implementer" 0x41 "CPU variant" 0x4 "CPU part" 0xd0c >"$folder/root/proc/cpuinfo"

# The script names itself as the program, so that it is `sys.executable` and children need no binfmt_misc.
cat >"$folder/python" <<SCRIPT
#!/bin/sh
export PYTHONHOME="$folder/root/usr"
exec qemu-aarch64-static -cpu neoverse-n1 -L "$folder/root" -0 "$folder/python" "$folder/root/usr/bin/$version" "\$@"
SCRIPT
chmod +x "$folder/python"
