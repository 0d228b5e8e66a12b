#!/bin/sh
# The whole user space of the tiny guest: report the disks on the console,
# run the config drive's user data if it is a script, then wait for the power
# button. tiny_guest.py parses the report.

export PATH=/bin:/sbin

# A marker fills bytes 768 to 831 of a disk. ext4 and swap start at byte 1024,
# FAT32 reserves these bytes, and so does the root image. Counting from the
# start finds them again after the disk has grown.
MARKER_BYTES=64
MARKER_BLOCK=12

all_devices_have_nodes() {
    for usb in /sys/bus/usb/drivers/usb-storage/*:*; do
        [ -e "$usb" ] || continue
        set -- "$usb"/host*/target*/*/block/*
        [ -e "$1" ] || return 1
    done
    for scsi in /sys/class/scsi_device/*; do
        [ -e "$scsi" ] || continue
        set -- "$scsi"/device/block/*
        [ -e "/dev/${1##*/}" ] || return 1
    done
}

# Nothing announces that a USB bus is fully enumerated, so wait until it has
# stopped changing and no kernel thread is blocked on it.
wait_for_usb() {
    [ -e /sys/bus/usb/devices/usb1 ] || return 0
    before=
    while
        now=$(echo /sys/bus/usb/devices/*)
        [ "$now" != "$before" ] || grep -qs ') D ' /proc/[0-9]*/stat
    do
        before=$now
        sleep 1
    done
}

udev_knows_all_disks() {
    for number in /sys/block/[sv]d*/dev /sys/block/sr*/dev; do
        [ -e "$number" ] || continue
        [ -e "/run/udev/data/b$(cat "$number")" ] || return 1
    done
}

find_disks() {
    # shellcheck disable=SC2046
    modprobe -a $(cat /etc/modules)
    wait_for_usb
    until all_devices_have_nodes; do sleep 0.1; done
    /lib/systemd/systemd-udevd --daemon --resolve-names=never 2>/dev/null
    # The kernel drops the events of a disk that it is still adding.
    until udev_knows_all_disks; do
        udevadm trigger --action=add --subsystem-match=block
        udevadm settle
    done
    udevadm control --exit
}

serial_of() {
    path=$(readlink -f "/sys/block/$1")
    case $path in
    */usb[0-9]*) cat "${path%/*/host*}/serial" ;;
    */block/vd*) cat "$path/serial" ;;
    *) tail -c +5 "$path/device/vpd_pg80" ;;
    esac 2>/dev/null | tr -d ' \0\n'
}

links_of() {
    for link in /dev/disk/by-id/*; do
        [ "$link" -ef "/dev/$1" ] && printf '%s,' "${link##*/}"
    done
}

read_marker() {
    dd if="/dev/$1" bs=$MARKER_BYTES skip=$MARKER_BLOCK count=1 2>/dev/null |
        tr -d '\0' | sed -n 's/^tiny-guest-marker:\([0-9a-f-]*\) *$/\1/p'
}

write_marker() {
    read -r fresh </proc/sys/kernel/random/uuid
    printf "%-${MARKER_BYTES}s" "tiny-guest-marker:$fresh" |
        dd of="/dev/$1" bs=$MARKER_BYTES seek=$MARKER_BLOCK count=1 \
            conv=notrunc,fsync 2>/dev/null
}

describe_disk() {
    state=found
    marker=$(read_marker "$1")
    if [ -z "$marker" ]; then
        state=new
        write_marker "$1"
        marker=$(read_marker "$1")
    fi
    read -r sectors <"/sys/block/$1/size"
    echo "disk name=$1 size=$((sectors * 512)) serial=$(serial_of "$1")" \
        "links=$(links_of "$1") marker=$marker state=$state"
}

report() {
    config_drive=/dev/disk/by-label/config-2
    read -r boot_id </proc/sys/kernel/random/boot_id
    echo
    echo "TINY-GUEST-BEGIN $boot_id"
    for disk in /sys/block/[sv]d*; do
        name=${disk##*/}
        [ -e "$disk" ] && ! [ "/dev/$name" -ef $config_drive ] &&
            describe_disk "$name"
    done
    if [ -e $config_drive ] && mount -r $config_drive /mnt; then
        echo "metadata $(tr -d '\n' </mnt/openstack/latest/meta_data.json)"
        cp /mnt/openstack/latest/user_data /run 2>/dev/null
        umount /mnt
    fi
    echo "TINY-GUEST-END $boot_id"
}

power_button() {
    for event in /sys/class/input/event*; do
        grep -qs 'Power Button' "$event/device/name" &&
            echo "/dev/input/${event##*/}" && return
    done
    echo /dev/console
}

mount -t proc proc /proc
mount -t sysfs sysfs /sys
mount -t devtmpfs devtmpfs /dev
exec </dev/null >/dev/console 2>&1
find_disks
# Opened first, so that a press right after the report is not missed.
exec <"$(power_button)"
# A kernel message must not land in the middle of the report.
dmesg -n 1
report >/run/report
cat /run/report
if [ "$(head -c 2 /run/user_data 2>/dev/null)" = '#!' ]; then
    sh /run/user_data </dev/null
fi
dd bs=24 count=1 >/dev/null 2>&1
poweroff -f
