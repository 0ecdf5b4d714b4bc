#!/usr/bin/env bash
# Sets up Python for 64-bit Windows under Wine: windows.sh PYTHON FOLDER
#   FOLDER/python  starts it. Its standard streams must be pipes or a terminal.
#   FOLDER/conda   conda-forge's Python, with Microsoft's C runtime
#   FOLDER/site    the wheels
#   FOLDER/wine    Wine's drive C: and registry
source "$(dirname "$0")/common.sh"

need_program wine wine wine64
if [ ! -f "$folder/conda/.ready" ]; then
    command -v micromamba >/dev/null || { echo "Python for Windows comes from conda-forge: install micromamba." >&2; exit 1; }
    rm -rf "$folder/conda"
    micromamba create --yes --quiet --prefix "$folder/conda" --channel conda-forge --platform win-64 python=3.11
    touch "$folder/conda/.ready"
fi
install_wheels "$folder/site" 3.11 win_amd64
echo "Z:$folder/site" >"$folder/conda/Lib/site-packages/wheels.pth"

# Without Mono and Gecko, Wine downloads nothing. NumPy and Numba crash on Wine's own C runtime.
cat >"$folder/environment" <<SCRIPT
export WINEPREFIX="$folder/wine" WINEPATH="Z:$folder/conda/Library/bin" WINEDEBUG=-all
export WINEDLLOVERRIDES="mscoree,mshtml,winemenubuilder.exe,winedbg.exe=;ucrtbase=n,b"
SCRIPT
cat >"$folder/python" <<SCRIPT
#!/bin/sh
. "$folder/environment"
exec wine "$folder/conda/python.exe" "\$@"
SCRIPT
chmod +x "$folder/python"
if [ ! -f "$folder/wine/.ready" ]; then
    source "$folder/environment"
    wine winecfg -v win10
    wineserver --wait
    touch "$folder/wine/.ready"
fi
