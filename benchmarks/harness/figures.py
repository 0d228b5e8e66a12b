"""Samples, and the figures that are made of them."""

import collections
import math
import pathlib
import re
import statistics
import time


class Case:
    """The samples of one set-up. Its figures' names begin with its own."""

    def __init__(self, report, prefix=()):
        self._report = report
        self._prefix = prefix
        self.samples = collections.defaultdict(list)

    def case(self, *words):
        return Case(self._report, (*self._prefix, *words))

    def add(self, **samples):
        for name, value in samples.items():
            self.samples[name].append(value)

    def time(self, name, function, *args):
        """Call the function, and keep its wall time as a sample."""
        start = time.perf_counter()
        result = function(*args)
        self.samples[name].append(time.perf_counter() - start)
        return result

    def drop_warm_up(self):
        for samples in self.samples.values():
            del samples[0]

    def median(self, name):
        return statistics.median(self.samples[name])

    def report(self, name, value, remark=''):
        self._report('_'.join(map(str, (*self._prefix, name))), value, remark)

    def report_medians(self, *names, unit='seconds'):
        for name in names:
            low, high = min(self.samples[name]), max(self.samples[name])
            spread = f'({brief(low)} to {brief(high)})' * (low != high)
            self.report(f'{name}_{unit}', self.median(name), spread)

    def compare(self, ours, *peers, unit='seconds'):
        """Report the medians, and ours over each peer's: ``OURS_vs_PEER``."""
        self.report_medians(ours, *peers, unit=unit)
        for peer in peers:
            ratio = self.median(ours) / self.median(peer)
            self.report(f'{ours}_vs_{peer}', ratio)


class Bench(Case):
    """One run: its options, and its figures. Each is shown as it comes."""

    def __init__(self, options, stream):
        super().__init__(self._keep)
        self.options = options
        self.figures = {}
        self._stream = stream

    def size(self, full, quick):
        return quick if self.options.quick else full

    def rounds(self, full):
        return self.options.rounds or self.size(full, 1)

    def _keep(self, name, value, remark):
        if name in self.figures:
            # Several comparisons may have one peer.
            assert self.figures[name] == value, f'{name} has two values'
            return
        self.figures[name] = value
        line = f'{name:54} {brief(value):>9} {remark}'
        print(line.rstrip(), file=self._stream, flush=True)


def brief(value):
    return f'{value:,.0f}' if value >= 1000 else f'{value:.4g}'


def percentile(samples, percent):
    """Return the sample that so many percent of them do not exceed."""
    return sorted(samples)[math.ceil(len(samples) * percent / 100) - 1]


def peak_mib(pid='self'):
    """Return a process's peak memory so far, or 0 once it has ended."""
    status = pathlib.Path(f'/proc/{pid}/status').read_text()
    found = re.search(r'VmHWM:\s*(\d+)', status)
    return int(found[1]) / 1024 if found else 0
