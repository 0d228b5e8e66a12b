"""Runs on the control node, and keeps its MariaDB until the node ends."""

import pathlib
import signal

from tests.rigs.databases import databases

SOCKET = '/run/mariadb.sock'
_DATABASES = (
    *('keystone', 'glance', 'placement'),
    *('nova_api', 'nova_cell0', 'nova_cell1'),
)


def url(database):
    return (
        f'mysql+pymysql://{databases.USER}:{databases.PASSWORD}@localhost/'
        f'{database}?unix_socket={SOCKET}'
    )


def main():
    with databases.mariadb() as server:
        for name in _DATABASES:
            server.create_database(name)
        pathlib.Path(SOCKET).symlink_to(server.socket)
        signal.pause()


if __name__ == '__main__':
    main()
