"""Backups of servers' grouped disks, which restic stores."""
