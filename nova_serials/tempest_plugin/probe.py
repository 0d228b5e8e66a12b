"""Ask a Linux guest what it sees of its disks.

One script does the looking, whether it is run over SSH or as user data. It
needs no more than BusyBox, so that CirrOS will do.
"""

import base64
import dataclasses
import json
import re
import shlex
from typing import Any
from typing import Protocol

_PREFIX = 'nova-serials-probe'
_SECTOR_BYTES = 512

# Only the tail of meta_data.json is printed: the rest holds the password.
_SCRIPT = rf"""
PATH=$PATH:/sbin:/usr/sbin
say() {{ printf '%s\n' "{_PREFIX} $*"; }}
serial_of() {{
    path=$(readlink -f "$1")
    case $path in
    */usb[0-9]*) cat "${{path%/*/host*}}/serial" ;;
    */vd*) cat "$path/serial" ;;
    *) tail -c +5 "$path/device/vpd_pg80" ;;
    esac 2>/dev/null | tr -d ' \0\n'
}}
say begin
for disk in /sys/block/[sv]d*; do
    [ -e "$disk" ] || continue
    say disk "${{disk##*/}}" "$(cat "$disk/size")" "$(serial_of "$disk")"
done
drive=/dev/disk/by-label/config-2
[ -e $drive ] || drive=$(findfs LABEL=config-2 2>/dev/null)
place=/run/{_PREFIX}.$$
mkdir -p $place
if [ -n "$drive" ] && mount -r "$drive" $place; then
    metadata=$place/openstack/latest/meta_data.json
    say devices "$(sed -n 's/.*"devices": *\[/[/p' $metadata)"
    umount $place
fi
rmdir $place
say end
"""


class Shell(Protocol):
    """The part of Tempest's RemoteClient that the probe uses."""

    def exec_command(self, cmd: str) -> str: ...


@dataclasses.dataclass(frozen=True)
class Disk:
    name: str
    #: In bytes.
    size: int
    #: Empty if the disk has none. Some buses show only the first part.
    serial: str


@dataclasses.dataclass(frozen=True)
class View:
    disks: tuple[Disk, ...]
    #: The config drive's device metadata; None without a config drive.
    devices: list[dict[str, Any]] | None


def over_ssh(shell: Shell) -> View | None:
    """Run the probe in a guest whose user may use sudo."""
    return parse(shell.exec_command(f'sudo sh -c {shlex.quote(_SCRIPT)}'))


def user_data() -> str:
    """Return user data that runs the probe, and prints on the console."""
    script = f'#!/bin/sh\nexec >/dev/console\n{_SCRIPT}'
    return base64.b64encode(script.encode()).decode()


def parse(output: str) -> View | None:
    """Return the last whole report in the output, if there is one yet."""
    view = None
    disks: list[Disk] = []
    devices = None
    for kind, rest in re.findall(rf'{_PREFIX} (\w+) ?([^\r\n]*)', output):
        if kind == 'begin':
            disks, devices = [], None
        elif kind == 'end':
            view = View(tuple(disks), devices)
        elif kind == 'devices':
            devices = _parse_devices(rest)
        elif disk := re.match(r'(\w+) (\d+) ?(\S*)', rest):
            disks.append(Disk(disk[1], int(disk[2]) * _SECTOR_BYTES, disk[3]))
    return view


def _parse_devices(text: str) -> list[dict[str, Any]] | None:
    try:
        devices: list[dict[str, Any]] = json.JSONDecoder().raw_decode(text)[0]
    except ValueError:
        # The console log can be read while the line is being written.
        return None
    return devices
