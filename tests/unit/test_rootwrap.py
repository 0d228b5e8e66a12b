"""The package ships no rootwrap filter, since its helper needs none."""

from oslo_config import cfg
from oslo_rootwrap import wrapper

from nova_serials.host import privsep


def test_rootwrap_lets_the_helper_through_with_no_filter(monkeypatch):
    files = ['/etc/nova/nova.conf']
    monkeypatch.setattr(cfg.CONF, 'config_file', files, raising=False)
    argv = privsep.CONTEXT.helper_command('/tmp/tmpabc/privsep.sock')

    helper = argv[argv.index('privsep-helper') :]

    assert any(rule.match(helper) for rule in wrapper.load_filters([]))
