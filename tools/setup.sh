# shellcheck shell=bash
# The set-up that tools/bench, tools/demo and tools/test share. It writes to
# standard error only, so that standard output is the caller's.

checkout=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
toolbox=$checkout/.tox/.toolbox

say() {
    echo "tools/${0##*/}: $*" >&2
}

die() {
    say "$@"
    exit 2
}

as_root() {
    if ((EUID == 0)); then
        "$@"
    elif command -v sudo >/dev/null; then
        sudo "$@"
    else
        die 'this needs root, and there is no sudo: run it as root'
    fi
}

# Print the packages of bindep.txt for a profile and a platform. bindep itself
# is of no use before there is a python3-venv to install it with.
wanted_packages() {
    awk -v profile="$1" -v platform="platform:$2" '
        { sub(/#.*/, ""); gsub(/[][]/, " ") }
        NF {
            profiles = chosen = excluded = 0
            for (i = 2; i <= NF; i++) {
                if ($i ~ /^!/) excluded += ($i == "!" platform)
                else { profiles++; chosen += ($i == profile) }
            }
            if (!excluded && (chosen || !profiles)) print $1
        }' "$checkout/bindep.txt"
}

# Names that are provided count: busybox-static will do for busybox.
installed_packages() {
    dpkg-query --show --showformat='${db:Status-Status} ${Package} ${Provides}\n' |
        sed -n 's/^installed //p' | tr -s ', ' '\n'
}

platform() {
    # shellcheck disable=SC1091
    (. /etc/os-release && echo "$ID-${VERSION_CODENAME:-}")
}

install_system_packages() {
    command -v apt-get >/dev/null && [[ $(uname -m) == x86_64 ]] ||
        die 'this needs Debian or Ubuntu on x86-64'
    local missing kernel=${XDG_CACHE_HOME:-$HOME/.cache}/nova-serials/kernel
    mapfile -t missing < <(
        wanted_packages "$1" "$(platform)" |
            grep -vxFf <(installed_packages)
    )
    if ((${#missing[@]})); then
        say "installing what is missing of bindep.txt: ${missing[*]}"
        as_root "$checkout/tools/install-packages" "${missing[@]}" >&2 ||
            die 'the packages could not be installed; see above'
    elif [[ ! -e $kernel ]]; then
        # An old index names a kernel that the mirrors no longer have.
        say "updating apt's index, to download the guest's kernel"
        (as_root apt-get update -qq >&2) || say 'going on with the old index'
    fi
}

is_recent() {
    "$1" -c 'import sys; sys.exit(sys.version_info < (3, 10))'
}

install_toolbox() {
    if ! "$toolbox/bin/tox" --version &>/dev/null; then
        say "installing tox and uv in $toolbox"
        # The distribution's Python is an optimised build. In the kernel rig it
        # is almost twice as fast as one that pyenv has compiled.
        local python=/usr/bin/python3
        is_recent "$python" || python=python3
        is_recent "$python" ||
            die 'python3 is older than 3.10: put a newer one on PATH'
        "$python" -m venv --clear "$toolbox" >&2
        "$toolbox/bin/pip" install --quiet 'tox>=4.22' tox-uv 'uv>=0.7' >&2
    fi
}

# Install the checkout in a virtual environment, with the wheel's extras and
# one of pyproject.toml's groups.
install_wheel() {
    local venv=$1 extras=$2 group=$3 uv=$toolbox/bin/uv
    say "building the wheel and installing it, with Nova, in $venv"
    {
        "$uv" venv --quiet --allow-existing --python "$toolbox/bin/python" "$venv" &&
            { "$uv" build --clear --python "$venv" --out-dir "$venv/dist" \
                &>"$venv/build.log" || ! tail "$venv/build.log"; } &&
            "$uv" pip install --quiet --python "$venv" --compile-bytecode \
                --reinstall-package nova-serials --group "$group" \
                "$(echo "$venv"/dist/*.whl)[$extras]"
    } >&2 || die 'the wheel could not be installed; see above'
}

# After "sudo tools/test", the checkout's owner must be able to run it again.
return_files_to_owner() {
    find "$checkout" -xdev -uid 0 -exec chown -h --reference="$checkout" {} +
}

set_up() {
    cd "$checkout" || exit
    if ((EUID == 0)) && [[ ${SUDO_UID:-0} != 0 && $SUDO_UID == $(stat -c %u .) ]]; then
        # Hard links would hand root's own cache over too.
        export UV_LINK_MODE=copy
        trap return_files_to_owner EXIT
    fi
    install_system_packages "$1"
    install_toolbox
}

# Become the command, so that it gets our signals, unless a trap must follow.
run_last() {
    [[ -n $(trap -p EXIT) ]] || exec "$@"
    "$@"
}
