"""User data for the tiny guest: write numbered sectors until the button.

Each boot takes the next page of the root disk. The page's first sector says
``begun``, and after a clean shutdown ``ended``. The others have their numbers.
"""

import re

_FIRST = 400_000
_PAGE = 16_384
_SCRIPT = f"""#!/bin/sh
put() {{
    printf '%-512s' "$2" | dd of=/dev/vda bs=512 seek=$((page + $1)) count=1 \\
        iflag=fullblock conv=notrunc,fsync 2>/dev/null
}}
page={_FIRST}
while dd if=/dev/vda bs=512 skip=$page count=1 2>/dev/null | grep -q '[ne]'; do
    page=$((page + {_PAGE}))
done
button=$(for fd in /proc/1/fd/*; do readlink $fd; done | grep /dev/input)
put 0 begun
(
    number=1
    while put $number $number; do
        echo "wrote $(((page - {_FIRST}) / {_PAGE})) $number."
        number=$((number + 1))
        sleep 0.1
    done
) &
@MORE@
dd if="$button" bs=24 count=1 >/dev/null 2>&1
put 0 ended
poweroff -f
"""
_AGENT = """
name=$(grep -l guest_agent /sys/class/virtio-ports/*/name)
exec 3<>"/dev/$(basename "${name%/name}")"
while :; do
    read -r line <&3 || sleep 0.1
    id=${line##*:}
    case $line in
    *guest-sync*) @SYNC@ ;;
    *guest-shutdown*) @SHUTDOWN@ ;;
    esac
done &
"""


def agent(shutdown, sync='echo "{\\"return\\": ${id%?}" >&3'):
    """Return ``more`` for a guest agent that meets requests with commands."""
    return _AGENT.replace('@SYNC@', sync).replace('@SHUTDOWN@', shutdown)


def script(more=''):
    """:param more: a command that runs before the wait for the button."""
    return _SCRIPT.replace('@MORE@', more)


def written(console, boot):
    """Return how many writes of a boot, counted from 0, have ended."""
    return max(map(int, re.findall(rf'wrote {boot} (\d+)\.', console) or [0]))


def page(read, boot):
    """Return a boot's first word, and how many numbers follow it.

    :param read: gets an offset and a size in the root disk.
    """
    data = read((_FIRST + boot * _PAGE) * 512, _PAGE * 512)
    sectors = [data[at : at + 512] for at in range(0, len(data), 512)]
    count = 0
    while sectors[count + 1].strip() == b'%d' % (count + 1):
        count += 1
    return sectors[0].strip(b' \0').decode(), count
