"""Keeping each guest's disks within their shares.

A domain gets its limits in the XML from which QEMU starts. From then on one
thread follows the host's record and the groups file, which between them show
every change of a share, whichever process has made it.
"""

from collections.abc import Iterable
from collections.abc import Iterator
import contextlib
import copy
import dataclasses
import os
import threading
import time
from typing import Any

from lxml import etree
from nova import exception
import nova.conf
from nova.virt.libvirt import guest as libvirt_guest
from oslo_log import log as logging

from nova_serials import exceptions
from nova_serials.groups import shares
from nova_serials.host import documents
from nova_serials.host import retry
from nova_serials.host.qemu import write_limits
from nova_serials.servers import disk_lists
from nova_serials.servers.access import io_limits
from nova_serials.virt.grouped import disks as group_disks
from nova_serials.virt.grouped import room_guard
from nova_serials.volumes import api

CONF = nova.conf.CONF
LOG = logging.getLogger(__name__)

WATCH_SECONDS = 1.0
# A directory's room, and a domain's XML, change without the record.
_ROUND_SECONDS = 60
_RETRY_SECONDS = 5
_ANSWER_SECONDS = 5
_VERSION = 1
# A request passes whole, and pays afterwards. QEMU would first merge up to 32
# of them, and would take one for 2 GiB of zeros.
_SMALL_REQUESTS = {'request-merging': False, 'max-write-zeroes-sectors': 2048}


@dataclasses.dataclass(frozen=True)
class _Reading:
    stamp: object = None
    division: shares.Division = shares.Division()  # noqa: RUF009
    #: The groups that have a speed, in lower case.
    groups: frozenset[str] = frozenset()

    def of(self, disk_list: disk_lists.DiskList) -> io_limits.Shares:
        """A volume whose drive cannot be read keeps the limits that it has."""
        return {
            name: self.division.volumes.get(disk.name)
            for name, disk in disk_list.items()
            if disk.name in self.division.volumes
            or disk.group.lower() not in self.groups
        }


@dataclasses.dataclass(frozen=True)
class Offer:
    """What the destination of a live migration gives each disk."""

    disks: dict[str, shares.Share]
    #: The bytes a second at which it may be filled.
    rates: dict[str, int]

    @classmethod
    def of(cls, data: Any) -> 'Offer':
        """:param data: Nova's, as the destination has returned it."""
        text = data.filename if 'filename' in data else ''
        with contextlib.suppress(ValueError, documents.UnknownVersion):
            return documents.decode(text.encode(), cls, [_VERSION])
        return cls({}, {})


class IoShares:
    def __init__(self, driver: Any, volumes: api.Volumes) -> None:
        self._driver = driver
        self._volumes = volumes
        self._instances_path: str = CONF.instances_path
        self._reading = _Reading()
        self._reading_lock = threading.Lock()
        self._stopping = threading.Event()
        self._launches = 0
        # A domain may still have a share, even if no group has a speed.
        self._has_set = False
        # The servers whose libvirt has yet to answer, and that have failed.
        self._busy: set[str] = set()
        self._failed: set[str] = set()

    def start(self) -> None:
        for domain in self._driver._host.list_instance_domains():
            with contextlib.suppress(libvirt_guest.libvirt.libvirtError):
                self._has_set |= write_limits.SHARE in domain.XMLDesc(0)
        threading.Thread(target=self._watch, daemon=True).start()

    def stop(self) -> None:
        self._stopping.set()

    def launched(self) -> None:
        """A guest runs here now, and may have missed a change of its share."""
        self._launches += 1

    # Before QEMU starts.

    def of(self, instance: Any) -> io_limits.Shares:
        if not (disk_list := group_disks.listed_for(instance)):
            return {}
        try:
            reading = self._read()
            if reading.of(disk_list).keys() != disk_list.keys():
                reading = self._read(again=True)
        except exceptions.Error as error:
            LOG.warning('Cannot read the shares: %s', error, instance=instance)
            return {}
        return reading.of(disk_list)

    def bounded(self, instance: Any, xml: str) -> str:
        """Return a new domain's XML, with what keeps its requests small."""
        names = [name for name, share in self.of(instance).items() if share]
        if not names or not self._driver._host.has_min_version(
            room_guard.LIBVIRT_WITH_OVERRIDES
        ):
            return xml
        domain: Any = etree.fromstring(xml)
        for name, disk in io_limits.disks_of(domain).items():
            if name in names and disk.find('target').get('bus') == 'virtio':
                room_guard.override(disk, _SMALL_REQUESTS)
        return str(etree.tostring(domain, encoding='unicode'))

    @contextlib.contextmanager
    def starting(self, instance: Any, xml: str) -> Iterator[str]:
        """Yield the XML from which QEMU is to start in the block."""
        yield self._limited(instance, xml)
        self.launched()

    def _limited(self, instance: Any, xml: str) -> str:
        found = self.of(instance)
        if not (any(found.values()) or write_limits.SHARE in xml):
            return xml
        self._has_set = True
        # libvirt restores a guest by the XML that was saved with it.
        guest = self._driver._copy.guest(instance)
        if guest and guest._domain.hasManagedSaveImage(0):
            secure = libvirt_guest.libvirt.VIR_DOMAIN_XML_SECURE
            saved = guest._domain.managedSaveGetXMLDesc(secure)
            if (new := io_limits.with_shares(saved, found)) != saved:
                guest._domain.managedSaveDefineXML(new, 0)
        return io_limits.with_shares(xml, found)

    def offer(self, instance: Any, data: Any) -> None:
        """Tell the source of a live migration of the shares here.

        Nova's data has no room for more. Its ``filename`` has served by now,
        in the check for shared storage, and no release reads it again.
        """
        if found := {n: s for n, s in self.of(instance).items() if s}:
            listed = group_disks.listed_for(instance)
            rates = self._reading.division.rates_to_fill(
                disk_lists.volumes(listed)
            )
            offer = Offer(
                found,
                {
                    n: rates[d.name]
                    for n, d in listed.items()
                    if d.name in rates
                },
            )
            data.filename = documents.encode(_VERSION, vars(offer)).decode()

    def migrating(self, instance: Any, offer: Offer, guest: Any) -> Any:
        """Return a guest that arrives with the destination's shares."""

        def migrate(*args: Any, destination_xml: str, **kwargs: Any) -> None:
            there = {name: offer.disks.get(name) for name in listed}
            xml = io_limits.with_shares(destination_xml, there)
            guest.migrate(*args, destination_xml=xml, **kwargs)

        if not (listed := group_disks.listed_for(instance)):
            return guest
        ours = copy.copy(guest)
        ours.migrate = migrate
        return ours

    # Under the running guests.

    def _read(self, again: bool = False) -> _Reading:
        with self._reading_lock:
            groups = self._volumes.groups
            stamp = groups.stamp()
            if again or stamp != self._reading.stamp:
                specs = groups.settings().groups
                named = frozenset(s.name.lower() for s in specs if s.speed)
                division = shares.Division()
                if named:
                    division = self._volumes.overview().division()
                    self._has_set = True
                self._reading = _Reading(stamp, division, named)
            return self._reading

    def _watch(self) -> None:
        stamp, due, round_due = None, 0.0, 0.0
        while not self._stopping.wait(WATCH_SECONDS):
            now = time.monotonic()
            before = stamp
            stamp = self._volumes.groups.stamp(), self._launches
            if stamp == before and now < due:
                continue
            if is_round := now >= round_due:
                round_due = now + _ROUND_SECONDS
            due = round_due
            try:
                if not self._follow(self._read(is_round and self._has_set)):
                    due = now + _RETRY_SECONDS
            except exceptions.Error as error:
                # The periodic task reports groups that cannot be read.
                LOG.debug('Cannot follow the shares: %s', error)
            except (
                exception.NovaException,
                libvirt_guest.libvirt.libvirtError,
            ):
                # Nova reports a libvirt that is away.
                due = now + _RETRY_SECONDS
            except Exception:
                LOG.exception('Cannot follow the shares.')

    def _follow(self, reading: _Reading) -> bool:
        """Tell whether every running disk has its share now."""
        if not self._has_set:
            return True
        listed, domains = {}, {}
        for domain in self._driver._host.list_instance_domains():
            server = domain.UUIDString()
            home = os.path.join(self._instances_path, server)
            with contextlib.suppress(disk_lists.InvalidDiskList):
                if disk_list := disk_lists.load(home):
                    listed[server], domains[server] = disk_list, domain

        def unfinished(servers: Iterable[str], raising: bool) -> set[str]:
            jobs = {
                s: _Job(domains[s], reading.of(listed[s]), raising)
                for s in servers
            }
            self._run(jobs)
            to_raise.update(s for s in jobs if jobs[s].to_raise)
            return {s for s in jobs if not jobs[s].done}

        to_raise: set[str] = set()
        late = unfinished(domains, raising=False)
        # What one of these may still use is not given to a neighbour.
        held = disk_lists.volumes(*(listed[server] for server in late))
        beside = reading.division.neighbours(held)
        late |= {s for s in to_raise if beside & disk_lists.volumes(listed[s])}
        late |= unfinished(to_raise - late, raising=True)
        if not (late or reading.groups):
            self._has_set = bool(self._reading.groups)
        self._failed &= late
        return not late

    def _run(self, jobs: dict[str, '_Job']) -> None:
        """Give each domain a thread, and wait only so long for them."""

        def run(server: str) -> None:
            try:
                jobs[server].run()
            except libvirt_guest.libvirt.libvirtError as error:
                gone = libvirt_guest.libvirt.VIR_ERR_NO_DOMAIN
                if not (
                    server in self._failed or error.get_error_code() == gone
                ):
                    LOG.warning(
                        'Cannot set the shares yet: %s',
                        error,
                        instance_uuid=server,
                    )
                self._failed.add(server)
            finally:
                self._busy.discard(server)

        started = jobs.keys() - self._busy
        self._busy |= started
        for server in started:
            threading.Thread(target=run, args=(server,), daemon=True).start()
        retry.until(lambda: self._busy.isdisjoint(started), _ANSWER_SECONDS)


@dataclasses.dataclass
class _Job:
    """Setting one domain's limits, both in force and saved."""

    domain: Any
    disks: io_limits.Shares
    raising: bool
    #: All that it was to set is in force.
    done: bool = False
    to_raise: bool = False

    def run(self) -> None:
        libvirt = libvirt_guest.libvirt
        live, saved = (
            io_limits.disks_of(etree.fromstring(self.domain.XMLDesc(flags)))
            for flags in (0, libvirt.VIR_DOMAIN_XML_INACTIVE)
        )
        names = sorted(self.disks.keys() & live.keys() & saved.keys())
        finished = [self._set(live[n], saved[n], self.disks[n]) for n in names]
        self.done = all(finished)

    def _set(self, live: Any, saved: Any, share: shares.Share | None) -> bool:
        libvirt = libvirt_guest.libvirt
        now, stored = io_limits.present(live), io_limits.present(saved)
        wanted = io_limits.wanted(saved, share)
        if not any(map(io_limits.is_ours, (now, stored, wanted))):
            return True
        lowers = io_limits.lowers(now, wanted) or (
            io_limits.lowers(stored, wanted)
        )
        if not (self.raising or lowers):
            self.to_raise |= not wanted == now == stored
            return True
        # A block job puts the saved limits back, so these come first.
        if stored != wanted:
            self.domain.setBlockIoTune(
                io_limits.target_of(saved),
                io_limits.parameters(wanted),
                libvirt.VIR_DOMAIN_AFFECT_CONFIG,
            )
        if now == wanted:
            return True
        possible = io_limits.for_running(live, wanted)
        if any(now.get(key, 0) != value for key, value in possible.items()):
            self.domain.setBlockIoTune(
                io_limits.target_of(live),
                possible,
                libvirt.VIR_DOMAIN_AFFECT_LIVE,
            )
        return bool(possible)
