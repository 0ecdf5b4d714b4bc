# What arm.sh and windows.sh share. Both are called as `SCRIPT PYTHON FOLDER`, and do nothing that is done already.
set -euo pipefail
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/../.." && pwd)
python=$(cd "$(dirname "$1")" && pwd)/$(basename "$1")
mkdir -p "$2"
folder=$(cd "$2" && pwd)

# need_program PROGRAM PACKAGE...: installs Debian's packages unless the program is there.
need_program() {
    command -v "$1" >/dev/null && return
    shift
    local as_root=()
    [ "$(id -u)" = 0 ] || as_root=(sudo)
    "${as_root[@]}" apt-get update -qq
    "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive apt-get install -qq --yes --no-install-recommends "$@"
}

# install_wheels TARGET PYTHON_VERSION PLATFORM...: installs the dependencies, in the versions that PYTHON has.
install_wheels() {
    local target=$1 version=$2 wanted
    shift 2
    wanted=$("$python" - "$root/pyproject.toml" <<'PYTHON'
import importlib.metadata, re, sys, tomllib

with open(sys.argv[1], "rb") as file:
    lines = tomllib.load(file)["project"]["dependencies"]
names = [re.match(r"[\w-]+", line)[0] for line in lines if "sys_platform" not in line]
print(*(f"{name}=={importlib.metadata.version(name)}" for name in names), sep="\n")
PYTHON
    cat "$root/requirements/emulation.txt")
    [ "$wanted" = "$(cat "$target/wanted.txt" 2>/dev/null)" ] && return
    rm -rf "$target"
    "$python" -m pip install --quiet --no-compile --no-warn-conflicts --only-binary=:all: --target "$target" --python-version "$version" \
        "${@/#/--platform=}" -c "$root/requirements/constraints.txt" -r <(echo "$wanted")
    echo "$wanted" >"$target/wanted.txt"
}
