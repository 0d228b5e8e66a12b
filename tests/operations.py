"""The table of operations, which the manual prints and the suites obey.

Every operation keeps every serial. The table says which keep the data too.
"""

import csv
import dataclasses
import pathlib


@dataclasses.dataclass(frozen=True)
class Operation:
    name: str
    kept: frozenset[str]
    in_real_guest: bool

    def keeps_data(self, kind):
        """Say whether a 'root', 'ephemeral' or 'swap' disk keeps its data."""
        return kind in self.kept


def _read():
    path = pathlib.Path(__file__).with_suffix('.csv')
    with path.open(newline='') as table:
        for row in csv.DictReader(table):
            yield Operation(
                row['Operation'],
                frozenset(
                    column.lower()
                    for column in ('Root', 'Ephemeral', 'Swap')
                    if row[column] == 'kept'
                ),
                row['Real guest'] == 'yes',
            )


OPERATIONS = {operation.name: operation for operation in _read()}
