"""Real Tempest finds the plugin, and its tests pass on the cloud."""

import os
import subprocess

from tests.rigs.cloud import node
from tests.rigs.cloud import settings


def tempest_settings(cloud, workspace):
    facts = cloud.facts
    absent = dict.fromkeys(('cinder', 'horizon', 'neutron', 'swift'), False)
    return {
        'DEFAULT': {'log_dir': workspace, 'log_file': 'tempest.log'},
        'oslo_concurrency': {'lock_path': workspace},
        'auth': {
            'admin_username': 'admin',
            'admin_password': facts['password'],
            'admin_project_name': 'admin',
            'admin_domain_name': 'Default',
        },
        'identity': {'uri_v3': facts['urls']['identity']},
        'compute': {
            'image_ref': facts['image'],
            'flavor_ref': 'small',
            'max_microversion': 'latest',
            'build_timeout': node.TIMEOUT,
        },
        'validation': {'run_validation': False},
        'service_available': absent,
    }


def run_tempest(cloud, workspace):
    config = workspace / 'tempest.conf'
    config.write_text(settings.render(tempest_settings(cloud, workspace)))
    return subprocess.run(
        [
            *(node.BIN / 'tempest', 'run', '--serial'),
            *('--config-file', config, '--regex', '^nova_serials'),
        ],
        cwd=workspace,
        env={**os.environ, 'PATH': node.PATH, 'HOME': str(workspace)},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def test_both_tests_pass_from_the_console_log(cloud, tmp_path):
    result = run_tempest(cloud, tmp_path)

    assert result.returncode == 0, result.stdout
    assert ' - Passed: 2\n' in result.stdout
    assert ' - Skipped: 0\n' in result.stdout
