"""The configuration of a Ceph that is as small and as quick as it can be."""

import base64
import secrets
import struct

OSDS = (0, 1, 2)
USER = 'nova'
# Even the log that Ceph keeps in memory costs much of its time.
_QUIET = (
    *('asok', 'auth', 'bdev', 'bluefs', 'bluestore', 'crush', 'finisher'),
    *('heartbeatmap', 'mgr', 'mgrc', 'mon', 'monc', 'ms', 'objclass'),
    *('optracker', 'osd', 'paxos', 'perfcounter', 'rocksdb', 'throttle', 'tp'),
)


def new_key():
    """Return an AES key, as ``ceph-authtool --gen-print-key`` would."""
    header = struct.pack('<HIIH', 1, 0, 0, 16)
    return base64.b64encode(header + secrets.token_bytes(16)).decode()


def _entity(key=None, **caps):
    lines = {f'caps {service}': f'"{cap}"' for service, cap in caps.items()}
    return {'key': key or new_key(), **lines}


def keyring(key, pools):
    """The user has no more rights than the manual gives it."""
    everything = dict.fromkeys(('mon', 'mgr', 'osd'), 'allow *')
    osd = {'mon': 'profile osd', 'mgr': 'profile osd', 'osd': 'allow *'}
    rbd = ', '.join(f'profile rbd pool={pool}' for pool in pools)
    return {
        'mon.': _entity(mon='allow *'),
        'mgr.a': _entity(mon='profile mgr', osd='allow *'),
        **{f'osd.{number}': _entity(**osd) for number in OSDS},
        'client.admin': _entity(**everything),
        f'client.{USER}': _entity(key, mon='profile rbd', osd=rbd),
    }


def client(fsid, monitor, keyring_path):
    """It has no time limit, as QEMU's must not."""
    return {
        'global': {'fsid': fsid, 'mon_host': monitor, 'keyring': keyring_path}
    }


def daemons(directory, fsid, address, monitor):
    return {
        'global': {
            **client(fsid, monitor, directory / 'all.keyring')['global'],
            **{f'debug_{name}': '0/0' for name in _QUIET},
            'admin_socket': '',
            'run_dir': directory,
            'crash_dir': directory / 'crash',
            'log_file': '',
            'ms_async_op_threads': 1,
            'ms_initial_backoff': 0.05,
            'ms_max_backoff': 1,
            'mon_client_hunt_interval': 1,
            'mon_client_hunt_interval_backoff': 1,
            'osd_pool_default_pg_autoscale_mode': 'off',
            'mgr_stats_period': 1,
            'mgr_tick_period': 1,
            'mgr_initial_modules': '',
            # A busy machine must not make a daemon look dead.
            'osd_heartbeat_grace': 60,
            'mon_mgr_beacon_grace': 600,
        },
        'mon': {
            'mon_data': directory / 'mon',
            'keyring': directory / 'mon/keyring',
            'mon_cluster_log_file': directory / 'cluster.log',
            'mon_cluster_log_file_level': 'info',
            'auth_allow_insecure_global_id_reclaim': False,
            'mon_allow_pool_delete': True,
            'mon_allow_pool_size_one': True,
            'mon_warn_on_pool_no_redundancy': False,
            'mon_data_avail_warn': 1,
            'mon_data_avail_crit': 0,
            'mon_osd_down_out_interval': 0,
            'mon_mgr_digest_period': 1,
            'paxos_propose_interval': 0.02,
            'paxos_min_wait': 0.005,
        },
        'mgr': {
            'public_addr': address,
            'mgr_data': directory / 'mgr',
            # With no modules it starts at once, and looks at no drive.
            'mgr_module_path': directory / 'mgr',
        },
        'osd': {
            'public_addr': address,
            'cluster_addr': address,
            'osd_data': directory / 'osd$id',
            'crush_location': 'root=default host=osd-host$id',
            'osd_class_update_on_start': False,
            'osd_numa_auto_affinity': False,
            'osd_op_num_shards': 1,
            'osd_op_num_threads_per_shard': 2,
            'osd_op_queue': 'wpq',
            'osd_enable_op_tracker': False,
            'osd_mon_report_interval': 1,
            'osd_recovery_sleep_hdd': 0,
            'osd_delete_sleep_hdd': 0,
            'osd_snap_trim_sleep_hdd': 0,
            'osd_max_backfills': 8,
            'osd_max_markdown_count': 1000,
            # Else a dead primary's lease holds its groups up for 48 seconds.
            'osd_pool_default_read_lease_ratio': 0.25,
            'bluestore_block_create': True,
            'bluestore_block_size': 32 << 30,
            'bluestore_cache_autotune': False,
            'bluestore_cache_size': 32 << 20,
            'bluestore_fsck_on_mkfs': False,
            'bluestore_prefer_deferred_size_hdd': 0,
        },
    }


def render(sections):
    return ''.join(
        f'[{name}]\n' + ''.join(f'{k} = {v}\n' for k, v in options.items())
        for name, options in sections.items()
    )
