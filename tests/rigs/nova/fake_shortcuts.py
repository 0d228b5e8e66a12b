"""Spares rig 1 the work that Nova's fixtures would repeat or wait for."""

import functools
import threading
import time
import types

import fixtures
from nova.api.openstack.compute import routes
from oslo_messaging._drivers import impl_fake
import sqlalchemy


class _Statements(sqlalchemy.util.LRUCache):
    """SQLAlchemy's keys begin with the dialect, one for each engine."""

    def get(self, key, default=None):
        return super().get(key[1:], default)

    def __setitem__(self, key, value):
        super().__setitem__(key[1:], value)


class SharedStatements(fixtures.Fixture):
    """Compiles each SQL statement once for all the tests' SQLite engines."""

    _statements = _Statements(2000)

    def _setUp(self):
        def share(connection):
            if connection.dialect.name == 'sqlite':
                connection.execution_options(compiled_cache=self._statements)

        listener = (sqlalchemy.Engine, 'engine_connect', share)
        sqlalchemy.event.listen(*listener)
        self.addCleanup(sqlalchemy.event.remove, *listener)


class SharedControllers(fixtures.Fixture):
    """Makes each of the API's controllers once, not once for each route."""

    def _setUp(self):
        @functools.cache
        def once(make):
            return functools.cache(make)

        def share(methods):
            if isinstance(methods, str):  # A redirection.
                return methods
            return {
                method: [once(make), action]
                for method, (make, action) in methods.items()
            }

        shared = tuple((path, share(m)) for path, m in routes.ROUTE_LIST)
        self.useFixture(fixtures.MockPatchObject(routes, 'ROUTE_LIST', shared))


class PromptMessages(fixtures.Fixture):
    """Wakes the fake RPC servers, which look at their queues every 50 ms."""

    def _setUp(self):
        self._news = threading.Condition()
        clock = types.SimpleNamespace(time=time.time, sleep=self._sleep)
        self.useFixture(fixtures.MockPatchObject(impl_fake, 'time', clock))
        self._wake_after(impl_fake.FakeExchange, 'deliver_message')
        self._wake_after(impl_fake.FakeListener, 'stop')

    def _sleep(self, seconds):
        with self._news:
            self._news.wait(seconds)

    def _wake_after(self, cls, name):
        original = getattr(cls, name)

        def method(*args, **kwargs):
            original(*args, **kwargs)
            with self._news:
                self._news.notify_all()

        self.useFixture(fixtures.MockPatchObject(cls, name, method))
