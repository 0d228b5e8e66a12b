"""What ``tools/demo --ceph`` does, on the suite's cloud."""

import json

from tests.demo import ceph as demo


def test_a_disk_loses_a_copy_and_its_host(stage, tmp_path, capsys):
    cloud = stage.cloud
    outcome = demo.play(cloud, tmp_path, lambda message: None)
    cloud.hosts['host1'].power_on()
    cloud.client.force_down('host1', False)

    assert demo.show(outcome, as_json=True) == 0
    printed = json.loads(capsys.readouterr().out)
    assert printed['ok'] and printed['writes_during_the_scale_down'] > 0
    for wrong in (
        {'copies_after': 3},
        {'data_is_intact': False},
        {'writes_found_by_the_guest': outcome['acknowledged_writes'] - 1},
    ):
        assert demo.show(outcome | wrong, as_json=False) == 1
