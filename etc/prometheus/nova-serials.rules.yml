# Alerts on the metrics of "nova-serials metrics". The annotation "manual" is
# the page of nova-serials' manual that says what to do.
groups:
  - name: nova-serials
    rules:
      - alert: NovaSerialsMetricsStale
        expr: time() - nova_serials_reading_timestamp_seconds > 600
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: The drives of {{ $labels.instance }} were not read for over 10 minutes.
          description: Its other alerts use old values. Run "nova-serials metrics" there.
          manual: monitoring.html#old-or-incomplete-values

      - alert: NovaSerialsMetricsIncomplete
        expr: nova_serials_reading_complete == 0
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: Not all {{ $labels.part }} of {{ $labels.instance }} can be seen.
          description: Run "nova-serials doctor" there.
          manual: monitoring.html#old-or-incomplete-values

      - alert: NovaSerialsGroupBroken
        expr: nova_serials_group_state{state="broken"} == 1
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: Group {{ $labels.group }} of {{ $labels.instance }} cannot be used.
          description: Run "nova-serials doctor" there.
          manual: drive-failure.html#see-what-has-happened

      - alert: NovaSerialsGroupAlmostFull
        expr: >-
          nova_serials_group_available_bytes / nova_serials_group_size_bytes < 0.05
          and nova_serials_group_configured == 1
          and ignoring (state) nova_serials_group_state{state="ok"} == 1
        for: 1h
        labels:
          severity: info
        annotations:
          summary: Group {{ $labels.group }} of {{ $labels.instance }} has {{ $value | humanizePercentage }} of its space left.
          description: Add a drive, if new servers and replicas need the room.
          manual: disk-groups.html#claiming-and-releasing-drives

      # Every host sees a shared group, so these alerts are for all of them.
      - alert: NovaSerialsSharedGroupUnavailable
        expr: count by (job, group) (nova_serials_group_state{state="unavailable"} == 1)
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: 'Hosts that cannot use group {{ $labels.group }}: {{ $value }}.'
          description: Run "ceph status", and "nova-serials group list --all-hosts".
          manual: ceph.html#when-ceph-is-sick

      - alert: NovaSerialsPoolNotOffered
        expr: min by (job, group, pool) (nova_serials_pool_offered) == 0
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: Pool {{ $labels.pool }} of group {{ $labels.group }} takes no new volumes.
          description: Its copies may be unsafe. "nova-serials doctor" gives the fix.
          manual: ceph.html#set-it-up

      - alert: NovaSerialsSharedGroupAlmostFull
        expr: 1 - min by (job, group) (nova_serials_shared_used_bytes / nova_serials_shared_size_bytes) < 0.1
        for: 1h
        labels:
          severity: warning
        annotations:
          summary: Group {{ $labels.group }} has {{ $value | humanizePercentage }} of its capacity left.
          description: An evacuation or a migration needs its disks' size free. Raise the capacity.
          manual: ceph.html#room

      - alert: NovaSerialsOldCopiesKept
        expr: sum by (job, group) (nova_serials_shared_volume_old_images) > 0
        for: 6h
        labels:
          severity: info
        annotations:
          summary: 'Images in group {{ $labels.group }} from before a change of copies: {{ $value }}.'
          description: They take room until you run "nova-serials replica delete".
          manual: ceph.html#room

      - alert: NovaSerialsDriveFailed
        expr: >-
          (nova_serials_drive_state{state!="ok"} == 1)
          * on (job, instance, group, drive) group_left (serial) nova_serials_drive_info
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: Drive {{ or $labels.serial $labels.drive }} of {{ $labels.instance }} is in the state {{ $labels.state }}.
          description: Run "nova-serials group show {{ $labels.group }}" there.
          manual: drive-failure.html

      - alert: NovaSerialsDriveSmartFailed
        expr: >-
          (nova_serials_drive_smart_passed == 0)
          * on (job, instance, group, drive) group_left (serial) nova_serials_drive_info
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: Drive {{ or $labels.serial $labels.drive }} of {{ $labels.instance }} says that it is failing.
          description: Empty it with "nova-serials group drain {{ $labels.drive }}", and replace it.
          manual: volume-moves.html#replacing-a-drive-before-it-fails

      - alert: NovaSerialsDriveWorn
        expr: >-
          (nova_serials_drive_wear_ratio >= 0.9)
          * on (job, instance, group, drive) group_left (serial) nova_serials_drive_info
        for: 1h
        labels:
          severity: warning
        annotations:
          summary: Drive {{ or $labels.serial $labels.drive }} of {{ $labels.instance }} has used {{ $value | humanizePercentage }} of its rated writes.
          description: Plan to replace it. The replicas of a mirror wear out together.
          manual: volume-moves.html#replacing-a-drive-before-it-fails

      - alert: NovaSerialsSecretUnusable
        expr: nova_serials_secret_usable == 0
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: The secret {{ with $labels.group }}of group {{ . }} {{ end }}on {{ $labels.instance }} is missing or wrong.
          description: Do not stop its encrypted servers, which could not start again. Run "nova-serials doctor" there.
          manual: encryption.html#if-the-secret-is-missing-or-wrong

      - alert: NovaSerialsRotationUnfinished
        expr: nova_serials_secret_rotating == 1
        for: 1h
        labels:
          severity: warning
        annotations:
          summary: The rotation of the secret on {{ $labels.instance }} has not ended.
          description: The host needs both secrets until then. Run "nova-serials secret rotate" there again.
          manual: encryption.html

      - alert: NovaSerialsVolumesLost
        expr: nova_serials_volumes{state="lost"} > 0
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: 'Lost volumes in group {{ $labels.group }} of {{ $labels.instance }}: {{ $value }}.'
          description: Their servers cannot start. Run "nova-serials volume list" there.
          manual: drive-failure.html#replace-the-lost-disks

      - alert: NovaSerialsOrphanedVolumes
        expr: nova_serials_orphaned_volumes > 0
        for: 6h
        labels:
          severity: warning
        annotations:
          summary: 'Orphans in group {{ $labels.group }} of {{ $labels.instance }}: {{ $value }}.'
          description: They take room and hold tenants' data. Run "nova-serials volume orphans" there.
          manual: moves.html#orphans

      # A large backlog is normal. One that does not change is not.
      - alert: NovaSerialsEraseStalled
        expr: >-
          nova_serials_drive_erase_backlog_bytes > 0
          and changes(nova_serials_drive_erase_backlog_bytes[1h]) == 0
        for: 1h
        labels:
          severity: warning
        annotations:
          summary: The erase of drive {{ $labels.drive }} of {{ $labels.instance }} makes no progress.
          description: Check that nova-compute runs there, and read its log.
          manual: disk-groups.html#erasing

      - alert: NovaSerialsMirrorDegraded
        expr: >-
          nova_serials_mirror_healthy_replicas < nova_serials_mirror_replicas
          and nova_serials_mirror_running == 1
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: A replica of {{ $labels.volume }} on {{ $labels.instance }} is not healthy.
          description: Run "nova-serials replica show {{ $labels.volume }}" there.
          manual: drive-failure.html#repair-the-mirrors

      - alert: NovaSerialsMirrorWritesPaused
        expr: nova_serials_mirror_writes_paused == 1
        labels:
          severity: critical
        annotations:
          summary: Writes to {{ $labels.volume }} on {{ $labels.instance }} are held.
          description: Too few replicas are healthy. Remove the failed one, or add a new one.
          manual: replicas.html#quorum

      - alert: NovaSerialsMirrorRebuildStalled
        expr: >-
          nova_serials_mirror_rebuild_progress_ratio
          and changes(nova_serials_mirror_rebuild_progress_ratio[1h]) == 0
        for: 6h
        labels:
          severity: warning
        annotations:
          summary: The rebuild of {{ $labels.volume }} on {{ $labels.instance }} makes no progress.
          description: It may wait for other rebuilds on its drives. See /proc/mdstat there.
          manual: replicas.html#adding-a-replica

      - alert: NovaSerialsMirrorCheckFailed
        expr: nova_serials_mirror_check_failed == 1
        labels:
          severity: critical
        annotations:
          summary: The replicas of {{ $labels.volume }} on {{ $labels.instance }} differ, or one cannot read.
          description: Run "nova-serials replica show {{ $labels.volume }}" there.
          manual: replicas.html#checking-the-replicas

      - alert: NovaSerialsMirrorCheckOverdue
        expr: time() - nova_serials_mirror_check_due_timestamp_seconds > 7 * 86400
        for: 1h
        labels:
          severity: warning
        annotations:
          summary: The check of {{ $labels.volume }} on {{ $labels.instance }} is over a week late.
          description: Check that nova-serials-replica-watch.service runs there.
          manual: replicas.html#checking-the-replicas

      - alert: NovaSerialsMoveInterrupted
        expr: nova_serials_move_running == 0
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: The move of {{ $labels.volume }} on {{ $labels.instance }} was interrupted.
          description: Its server may be paused. Run "nova-serials group apply" there.
          manual: volume-moves.html#if-a-move-is-interrupted

      # nova-compute recovers most of them by itself, within minutes.
      - alert: NovaSerialsHostMoveInterrupted
        expr: nova_serials_host_move_state{state="interrupted"} == 1
        for: 15m
        labels:
          severity: critical
        annotations:
          summary: The move of server {{ $labels.server }} has not ended on {{ $labels.instance }}.
          description: The server may be stopped. Run "nova-serials doctor" there.
          manual: moves.html#when-a-move-breaks-off

      # A backup takes time, so it may be late by one more interval.
      - alert: NovaSerialsBackupOverdue
        expr: time() - nova_serials_backup_due_timestamp_seconds > nova_serials_backup_interval_seconds
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: The backup of server {{ $labels.server }} on {{ $labels.instance }} is {{ $value | humanizeDuration }} late.
          description: Run "nova-serials doctor" there, and read nova-compute's log.
          manual: backups.html#watching
