"""Reporting the groups' room ahead of the periodic task."""

from concurrent import futures
import threading
from unittest import mock

from nova_serials.host import retry
from nova_serials.virt import compat
from nova_serials.virt.grouped import inventory
from nova_serials.volumes import overview


def test_changes_during_a_report_share_the_next(monkeypatch):
    events, began, placement_answers = [], [], threading.Event()

    def publish(driver, stats):
        events.append('report')
        assert placement_answers.wait(60)

    def change():
        reporter.changed()
        events.append('return')

    monkeypatch.setattr(compat, 'publish_stats', publish)
    volumes = mock.Mock(overview=overview.Overview)
    reporter = inventory.Reporter(mock.Mock(), volumes)
    reporter.eraser = mock.Mock()
    # This tells when each call has noted its change.
    reporter._clock = iter(lambda: began.append(0) or len(began), None)

    with futures.ThreadPoolExecutor(10) as pool:
        pool.submit(change)
        retry.until(lambda: events, 60)
        for _ in range(9):
            pool.submit(change)
        retry.until(lambda: len(began) > 10, 60)
        placement_answers.set()

    assert (events.count('report'), events.count('return')) == (2, 10)
    # None of the nine has returned before the report that has its change.
    assert events[:3].count('report') == 2
