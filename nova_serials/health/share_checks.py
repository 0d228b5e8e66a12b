"""``doctor``'s checks of a host whose disks have shares of their drives."""

from collections.abc import Iterator

from nova_serials.health.results import Result
from nova_serials.host import sysfs
from nova_serials.volumes import overview as overviews

CPUFREQ = '/sys/devices/system/cpu/cpufreq'
_SAVING = {'powersave', 'conservative', 'ondemand', 'schedutil'}


def examine(overview: overviews.Overview) -> Iterator[Result]:
    if any(group.speed for group in overview.groups):
        yield from _governors()
        yield from _crowded(overview)


def _governors() -> Iterator[Result]:
    """A machine that leaves this to its firmware or hypervisor has none."""
    found = {
        sysfs.read(CPUFREQ, policy, 'scaling_governor')
        for policy in sysfs.entries(CPUFREQ)
    } - {''}
    if saving := ', '.join(sorted(found & _SAVING)):
        yield (
            'cpu governor',
            'warning',
            f"{saving} saves power, and can delay the guests' I/O. Run "
            '"cpupower frequency-set -g performance" at each boot.',
        )
    elif found:
        yield 'cpu governor', 'ok', f'It is {", ".join(sorted(found))}.'


def _crowded(overview: overviews.Overview) -> Iterator[Result]:
    division = overview.division()
    disks = {d.id: d.disk for group in overview.groups for d in group.drives}
    for drive in filter(division.is_crowded, division.drives):
        yield (
            'shares',
            'warning',
            f'A volume on {disks[drive.members[0]]} gets one request a second '
            'or less. Move volumes off that drive, or check the "iops" of its '
            'group with "nova-serials group bench".',
        )
