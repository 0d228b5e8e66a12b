# shellcheck shell=bash
# DevStack sources this file at each phase, with the phase in $1 and $2.

function configure_nova_serials {
    # nova-cpu.conf is copied from this file when nova-compute starts.
    iniset "$NOVA_CONF" DEFAULT compute_driver serials.LibvirtDriver
    if [[ -z $NOVA_SERIALS_GROUPS_FILE ]]; then
        return
    fi
    iniset "$NOVA_CONF" disk_groups groups_file "$NOVA_SERIALS_GROUPS_FILE"
    iniset "$NOVA_CONF" grouped_disks receive_command \
        "$NOVA_BIN_DIR/nova-serials volume receive"

    local filters
    filters=$(iniget "$NOVA_CONF" filter_scheduler enabled_filters)
    iniset_multiline "$NOVA_CONF" filter_scheduler available_filters \
        nova.scheduler.filters.all_filters \
        nova_serials.scheduler.filters.DiskGroupFilter
    iniset "$NOVA_CONF" filter_scheduler enabled_filters \
        "$filters,DiskGroupFilter"
    iniset "$NOVA_CONF" filter_scheduler weight_classes \
        nova.scheduler.weights.all_weighers,nova_serials.scheduler.weights.DiskGroupWeigher
}

function prepare_nova_serials_host {
    if [[ -z $NOVA_SERIALS_GROUPS_FILE ]] || ! is_service_enabled n-cpu; then
        return 0
    fi
    install_package lvm2 mdadm smartmontools
    if is_ubuntu; then
        install_package fdisk
    fi
    sudo "$NOVA_BIN_DIR/nova-serials" host install
    sudo udevadm control --reload
}

function install_nova_serials {
    local python=$NOVA_BIN_DIR/python3 stray
    [[ -x $python ]] || python=python3
    PIP_VIRTUAL_ENV=${PROJECT_VENV[nova]:-} pip_install "$NOVA_SERIALS_DIR"

    # DevStack runs Nova from its checkout. The directory "nova" that the wheel
    # makes for the driver would hide that checkout from Python.
    stray=$("$python" -I -c 'from importlib import metadata
print(metadata.distribution("nova-serials").locate_file("nova"))')
    if [[ -d $stray && ! -e $stray/__init__.py ]]; then
        sudo rm -r "$stray"
    fi
    ln -sf "$NOVA_SERIALS_DIR/shim/serials.py" "$NOVA_DIR/nova/virt/serials.py"
}

case "${1-} ${2-}" in
'stack install')
    install_nova_serials
    prepare_nova_serials_host
    ;;
'stack post-config')
    configure_nova_serials
    ;;
'clean '*)
    sudo "$NOVA_BIN_DIR/nova-serials" host uninstall
    rm -f "$NOVA_DIR/nova/virt/serials.py"
    ;;
esac
