"""Of OpenStack-Ansible, only the plug-in that writes nova.conf is packaged."""

import runpy
import sys

from ansible.parsing.yaml import dumper
import yaml

from tests.templates import manual

PLUGIN = f'{sys.prefix}/share/ansible/plugins/action/config_template.py'


def test_the_overrides_give_the_options_of_a_plain_host(tmp_path, monkeypatch):
    variables = yaml.safe_load(
        manual.block('deployment', '# /etc/openstack_deploy/')
    )
    wanted = manual.scheduler_options(tmp_path)
    # The role adds these to its own filters.
    filters = [
        *wanted['enabled_filters'][:-1],
        *variables['nova_scheduler_extra_filters'],
    ]
    # Its last release expects an older Ansible, but only to write YAML.
    monkeypatch.setattr(
        dumper, 'AnsibleDumper', type('D', (yaml.SafeDumper,), {})
    )
    action = runpy.run_path(PLUGIN)['ActionModule']

    text, _ = object.__new__(action).return_config_overrides_ini(
        variables['nova_nova_conf_overrides'],
        f'[filter_scheduler]\nenabled_filters = {",".join(filters)}\n',
    )

    (tmp_path / 'nova.conf').write_text(text)
    config = manual.parse(tmp_path / 'nova.conf')
    assert dict(config.filter_scheduler) == wanted
    assert config.disk_groups.groups_file.startswith('/etc/nova-serials/')
    assert config.grouped_disks.receive_command.startswith('/usr/local/bin/')
