# Generated from a6e29ae; __init__.py says how. Do not edit.
commands:
  nova-serials:
    --debug: [takes 0]
    --help: [takes 0]
    --log-file: [takes 1]
    --quiet: [takes 0]
    --verbose: [takes 0, repeats, default 1]
    --version: [takes 0]
    -h: [takes 0]
    -q: [takes 0]
    -v: [takes 0, repeats, default 1]
    required: []
  nova-serials db contract:
    --conf: [takes 1, repeats]
    --confi: [takes 1, repeats]
    --config: [takes 1, repeats]
    --config-: [takes 1, repeats]
    --config-dir: [takes 1, repeats]
    --config-file: [takes 1, repeats]
    --connection: [takes 1]
    --help: [takes 0]
    --lock-timeout: [takes 1, default 2]
    --sql: [takes 0]
    --undo: [takes 0]
    -h: [takes 0]
    required: []
  nova-serials db expand:
    --conf: [takes 1, repeats]
    --confi: [takes 1, repeats]
    --config: [takes 1, repeats]
    --config-: [takes 1, repeats]
    --config-dir: [takes 1, repeats]
    --config-file: [takes 1, repeats]
    --connection: [takes 1]
    --help: [takes 0]
    --lock-timeout: [takes 1, default 2]
    --sql: [takes 0]
    -h: [takes 0]
    required: []
  nova-serials db migrate:
    --column: [takes 1, repeats]
    --conf: [takes 1, repeats]
    --confi: [takes 1, repeats]
    --config: [takes 1, repeats]
    --config-: [takes 1, repeats]
    --config-dir: [takes 1, repeats]
    --config-file: [takes 1, repeats]
    --connection: [takes 1]
    --dry-run: [takes 0]
    --format: [takes 1, choice csv, choice json, choice table, choice value, choice yaml, default table]
    --help: [takes 0]
    --max-count: [takes 1]
    --max-rate: [takes 1]
    --no-progress: [takes 0]
    --progress: [takes 0]
    --sort-ascending: [takes 0]
    --sort-column: [takes 1, repeats]
    --sort-descending: [takes 0]
    -c: [takes 1, repeats]
    -f: [takes 1, choice csv, choice json, choice table, choice value, choice yaml, default table]
    -h: [takes 0]
    required: []
  nova-serials db status:
    --column: [takes 1, repeats]
    --conf: [takes 1, repeats]
    --confi: [takes 1, repeats]
    --config: [takes 1, repeats]
    --config-: [takes 1, repeats]
    --config-dir: [takes 1, repeats]
    --config-file: [takes 1, repeats]
    --connection: [takes 1]
    --format: [takes 1, choice csv, choice json, choice table, choice value, choice yaml, default table]
    --help: [takes 0]
    --sort-ascending: [takes 0]
    --sort-column: [takes 1, repeats]
    --sort-descending: [takes 0]
    -c: [takes 1, repeats]
    -f: [takes 1, choice csv, choice json, choice table, choice value, choice yaml, default table]
    -h: [takes 0]
    required: []
  nova-serials disk adopt:
    --column: [takes 1, repeats]
    --conf: [takes 1, repeats]
    --confi: [takes 1, repeats]
    --config: [takes 1, repeats]
    --config-: [takes 1, repeats]
    --config-dir: [takes 1, repeats]
    --config-file: [takes 1, repeats]
    --connection: [takes 1]
    --dry-run: [takes 0]
    --format: [takes 1, choice csv, choice json, choice table, choice value, choice yaml, default table]
    --help: [takes 0]
    --libvirt-uri: [takes 1]
    --sort-ascending: [takes 0]
    --sort-column: [takes 1, repeats]
    --sort-descending: [takes 0]
    -c: [takes 1, repeats]
    -f: [takes 1, choice csv, choice json, choice table, choice value, choice yaml, default table]
    -h: [takes 0]
    argument 1: [takes 1, takes many]
    required: [argument 1]
  nova-serials disk audit:
    --column: [takes 1, repeats]
    --conf: [takes 1, repeats]
    --confi: [takes 1, repeats]
    --config: [takes 1, repeats]
    --config-: [takes 1, repeats]
    --config-dir: [takes 1, repeats]
    --config-file: [takes 1, repeats]
    --connection: [takes 1]
    --existing-instances: [takes 1, choice all, choice none, choice safe]
    --format: [takes 1, choice csv, choice json, choice table, choice value, choice yaml, default table]
    --help: [takes 0]
    --libvirt-uri: [takes 1]
    --sort-ascending: [takes 0]
    --sort-column: [takes 1, repeats]
    --sort-descending: [takes 0]
    -c: [takes 1, repeats]
    -f: [takes 1, choice csv, choice json, choice table, choice value, choice yaml, default table]
    -h: [takes 0]
    required: []
  nova-serials disk find:
    --column: [takes 1, repeats]
    --conf: [takes 1, repeats]
    --confi: [takes 1, repeats]
    --config: [takes 1, repeats]
    --config-: [takes 1, repeats]
    --config-dir: [takes 1, repeats]
    --config-file: [takes 1, repeats]
    --connection: [takes 1]
    --exhaustive: [takes 0]
    --existing-instances: [takes 1, choice all, choice none, choice safe]
    --format: [takes 1, choice csv, choice json, choice table, choice value, choice yaml, default table]
    --help: [takes 0]
    --sort-ascending: [takes 0]
    --sort-column: [takes 1, repeats]
    --sort-descending: [takes 0]
    -c: [takes 1, repeats]
    -f: [takes 1, choice csv, choice json, choice table, choice value, choice yaml, default table]
    -h: [takes 0]
    argument 1: [takes 1]
    required: [argument 1]
  nova-serials disk list:
    --column: [takes 1, repeats]
    --conf: [takes 1, repeats]
    --confi: [takes 1, repeats]
    --config: [takes 1, repeats]
    --config-: [takes 1, repeats]
    --config-dir: [takes 1, repeats]
    --config-file: [takes 1, repeats]
    --connection: [takes 1]
    --existing-instances: [takes 1, choice all, choice none, choice safe]
    --format: [takes 1, choice csv, choice json, choice table, choice value, choice yaml, default table]
    --help: [takes 0]
    --libvirt-uri: [takes 1]
    --sort-ascending: [takes 0]
    --sort-column: [takes 1, repeats]
    --sort-descending: [takes 0]
    -c: [takes 1, repeats]
    -f: [takes 1, choice csv, choice json, choice table, choice value, choice yaml, default table]
    -h: [takes 0]
    argument 1: [takes 1]
    required: [argument 1]
  nova-serials disk repair:
    --column: [takes 1, repeats]
    --conf: [takes 1, repeats]
    --confi: [takes 1, repeats]
    --config: [takes 1, repeats]
    --config-: [takes 1, repeats]
    --config-dir: [takes 1, repeats]
    --config-file: [takes 1, repeats]
    --connection: [takes 1]
    --dry-run: [takes 0]
    --existing-instances: [takes 1, choice all, choice none, choice safe]
    --format: [takes 1, choice csv, choice json, choice table, choice value, choice yaml, default table]
    --help: [takes 0]
    --libvirt-uri: [takes 1]
    --no-domain: [takes 0]
    --sort-ascending: [takes 0]
    --sort-column: [takes 1, repeats]
    --sort-descending: [takes 0]
    -c: [takes 1, repeats]
    -f: [takes 1, choice csv, choice json, choice table, choice value, choice yaml, default table]
    -h: [takes 0]
    argument 1: [takes 1]
    required: [argument 1]
  nova-serials doctor:
    --column: [takes 1, repeats]
    --conf: [takes 1, repeats]
    --confi: [takes 1, repeats]
    --config: [takes 1, repeats]
    --config-: [takes 1, repeats]
    --config-dir: [takes 1, repeats]
    --config-file: [takes 1, repeats]
    --format: [takes 1, choice csv, choice json, choice table, choice value, choice yaml, default table]
    --help: [takes 0]
    --sort-ascending: [takes 0]
    --sort-column: [takes 1, repeats]
    --sort-descending: [takes 0]
    -c: [takes 1, repeats]
    -f: [takes 1, choice csv, choice json, choice table, choice value, choice yaml, default table]
    -h: [takes 0]
    required: []
  nova-serials flavor check:
    --column: [takes 1, repeats]
    --conf: [takes 1, repeats]
    --confi: [takes 1, repeats]
    --config: [takes 1, repeats]
    --config-: [takes 1, repeats]
    --config-dir: [takes 1, repeats]
    --config-file: [takes 1, repeats]
    --format: [takes 1, choice csv, choice json, choice table, choice value, choice yaml, default table]
    --help: [takes 0]
    --sort-ascending: [takes 0]
    --sort-column: [takes 1, repeats]
    --sort-descending: [takes 0]
    -c: [takes 1, repeats]
    -f: [takes 1, choice csv, choice json, choice table, choice value, choice yaml, default table]
    -h: [takes 0]
    required: []
  nova-serials flavor specs:
    --disk: [takes 1]
    --encrypted: [takes 0]
    --ephemeral: [takes 1]
    --ephemeral-group: [takes 1]
    --exclusive: [takes 0]
    --format: [takes 1, choice json, choice options, choice yaml, default options]
    --help: [takes 0]
    --replicas: [takes 1]
    --root-group: [takes 1]
    --swap: [takes 1]
    --swap-group: [takes 1]
    -f: [takes 1, choice json, choice options, choice yaml, default options]
    -h: [takes 0]
    required: [--disk]
  nova-serials group adopt:
    --conf: [takes 1, repeats]
    --confi: [takes 1, repeats]
    --config: [takes 1, repeats]
    --config-: [takes 1, repeats]
    --config-dir: [takes 1, repeats]
    --config-file: [takes 1, repeats]
    --groups-file: [takes 1]
    --help: [takes 0]
    --unlisted: [takes 0]
    -h: [takes 0]
    argument 1: [takes 1]
    required: [argument 1]
  nova-serials group apply:
    --column: [takes 1, repeats]
    --conf: [takes 1, repeats]
    --confi: [takes 1, repeats]
    --config: [takes 1, repeats]
    --config-: [takes 1, repeats]
    --config-dir: [takes 1, repeats]
    --config-file: [takes 1, repeats]
    --erase: [takes 0]
    --format: [takes 1, choice csv, choice json, choice table, choice value, choice yaml, default table]
    --groups-file: [takes 1]
    --help: [takes 0]
    --sort-ascending: [takes 0]
    --sort-column: [takes 1, repeats]
    --sort-descending: [takes 0]
    --unlisted: [takes 0]
    -c: [takes 1, repeats]
    -f: [takes 1, choice csv, choice json, choice table, choice value, choice yaml, default table]
    -h: [takes 0]
    required: []
  nova-serials group convert:
    --conf: [takes 1, repeats]
    --confi: [takes 1, repeats]
    --config: [takes 1, repeats]
    --config-: [takes 1, repeats]
    --config-dir: [takes 1, repeats]
    --config-file: [takes 1, repeats]
    --format: [takes 1, choice json, choice yaml, default yaml]
    --groups-file: [takes 1]
    --help: [takes 0]
    --unlisted: [takes 0]
    -f: [takes 1, choice json, choice yaml, default yaml]
    -h: [takes 0]
    required: []
  nova-serials group cordon:
    --conf: [takes 1, repeats]
    --confi: [takes 1, repeats]
    --config: [takes 1, repeats]
    --config-: [takes 1, repeats]
    --config-dir: [takes 1, repeats]
    --config-file: [takes 1, repeats]
    --groups-file: [takes 1]
    --help: [takes 0]
    --unlisted: [takes 0]
    -h: [takes 0]
    argument 1: [takes 1]
    required: [argument 1]
  nova-serials group drain:
    --column: [takes 1, repeats]
    --conf: [takes 1, repeats]
    --confi: [takes 1, repeats]
    --config: [takes 1, repeats]
    --config-: [takes 1, repeats]
    --config-dir: [takes 1, repeats]
    --config-file: [takes 1, repeats]
    --dry-run: [takes 0]
    --format: [takes 1, choice csv, choice json, choice table, choice value, choice yaml, default table]
    --groups-file: [takes 1]
    --help: [takes 0]
    --rate: [takes 1]
    --sort-ascending: [takes 0]
    --sort-column: [takes 1, repeats]
    --sort-descending: [takes 0]
    --unlisted: [takes 0]
    -c: [takes 1, repeats]
    -f: [takes 1, choice csv, choice json, choice table, choice value, choice yaml, default table]
    -h: [takes 0]
    argument 1: [takes 1]
    required: [argument 1]
  nova-serials group list:
    --all-hosts: [takes 0]
    --column: [takes 1, repeats]
    --conf: [takes 1, repeats]
    --confi: [takes 1, repeats]
    --config: [takes 1, repeats]
    --config-: [takes 1, repeats]
    --config-dir: [takes 1, repeats]
    --config-file: [takes 1, repeats]
    --connection: [takes 1]
    --fi: [takes 0]
    --fit: [takes 0]
    --fits: [takes 1]
    --format: [takes 1, choice csv, choice json, choice table, choice value, choice yaml, default table]
    --groups-file: [takes 1]
    --help: [takes 0]
    --sort-ascending: [takes 0]
    --sort-column: [takes 1, repeats]
    --sort-descending: [takes 0]
    --unlisted: [takes 0]
    -c: [takes 1, repeats]
    -f: [takes 1, choice csv, choice json, choice table, choice value, choice yaml, default table]
    -h: [takes 0]
    required: []
  nova-serials group plan:
    --column: [takes 1, repeats]
    --conf: [takes 1, repeats]
    --confi: [takes 1, repeats]
    --config: [takes 1, repeats]
    --config-: [takes 1, repeats]
    --config-dir: [takes 1, repeats]
    --config-file: [takes 1, repeats]
    --format: [takes 1, choice csv, choice json, choice table, choice value, choice yaml, default table]
    --groups-file: [takes 1]
    --help: [takes 0]
    --sort-ascending: [takes 0]
    --sort-column: [takes 1, repeats]
    --sort-descending: [takes 0]
    --unlisted: [takes 0]
    -c: [takes 1, repeats]
    -f: [takes 1, choice csv, choice json, choice table, choice value, choice yaml, default table]
    -h: [takes 0]
    required: []
  nova-serials group release:
    --conf: [takes 1, repeats]
    --confi: [takes 1, repeats]
    --config: [takes 1, repeats]
    --config-: [takes 1, repeats]
    --config-dir: [takes 1, repeats]
    --config-file: [takes 1, repeats]
    --force: [takes 0]
    --groups-file: [takes 1]
    --help: [takes 0]
    --unlisted: [takes 0]
    -h: [takes 0]
    argument 1: [takes 1]
    required: [argument 1]
  nova-serials group show:
    --column: [takes 1, repeats]
    --conf: [takes 1, repeats]
    --confi: [takes 1, repeats]
    --config: [takes 1, repeats]
    --config-: [takes 1, repeats]
    --config-dir: [takes 1, repeats]
    --config-file: [takes 1, repeats]
    --format: [takes 1, choice csv, choice json, choice table, choice value, choice yaml, default table]
    --groups-file: [takes 1]
    --help: [takes 0]
    --sort-ascending: [takes 0]
    --sort-column: [takes 1, repeats]
    --sort-descending: [takes 0]
    --unlisted: [takes 0]
    -c: [takes 1, repeats]
    -f: [takes 1, choice csv, choice json, choice table, choice value, choice yaml, default table]
    -h: [takes 0]
    argument 1: [takes 0, takes 1]
    required: []
  nova-serials group uncordon:
    --conf: [takes 1, repeats]
    --confi: [takes 1, repeats]
    --config: [takes 1, repeats]
    --config-: [takes 1, repeats]
    --config-dir: [takes 1, repeats]
    --config-file: [takes 1, repeats]
    --groups-file: [takes 1]
    --help: [takes 0]
    --unlisted: [takes 0]
    -h: [takes 0]
    argument 1: [takes 1]
    required: [argument 1]
  nova-serials group validate:
    --column: [takes 1, repeats]
    --conf: [takes 1, repeats]
    --confi: [takes 1, repeats]
    --config: [takes 1, repeats]
    --config-: [takes 1, repeats]
    --config-dir: [takes 1, repeats]
    --config-file: [takes 1, repeats]
    --format: [takes 1, choice csv, choice json, choice table, choice value, choice yaml, default table]
    --groups-file: [takes 1]
    --help: [takes 0]
    --sort-ascending: [takes 0]
    --sort-column: [takes 1, repeats]
    --sort-descending: [takes 0]
    --unlisted: [takes 0]
    -c: [takes 1, repeats]
    -f: [takes 1, choice csv, choice json, choice table, choice value, choice yaml, default table]
    -h: [takes 0]
    required: []
  nova-serials guest user-data:
    --help: [takes 0]
    --metadata: [takes 1, repeats]
    --mount: [takes 1, repeats]
    --windows: [takes 0]
    -h: [takes 0]
    required: []
  nova-serials host install:
    --column: [takes 1, repeats]
    --force: [takes 0]
    --format: [takes 1, choice csv, choice json, choice table, choice value, choice yaml, default table]
    --help: [takes 0]
    --root: [takes 1, default /]
    --sort-ascending: [takes 0]
    --sort-column: [takes 1, repeats]
    --sort-descending: [takes 0]
    -c: [takes 1, repeats]
    -f: [takes 1, choice csv, choice json, choice table, choice value, choice yaml, default table]
    -h: [takes 0]
    required: []
  nova-serials host uninstall:
    --column: [takes 1, repeats]
    --force: [takes 0]
    --format: [takes 1, choice csv, choice json, choice table, choice value, choice yaml, default table]
    --help: [takes 0]
    --root: [takes 1, default /]
    --sort-ascending: [takes 0]
    --sort-column: [takes 1, repeats]
    --sort-descending: [takes 0]
    -c: [takes 1, repeats]
    -f: [takes 1, choice csv, choice json, choice table, choice value, choice yaml, default table]
    -h: [takes 0]
    required: []
  nova-serials metrics:
    --conf: [takes 1, repeats]
    --confi: [takes 1, repeats]
    --config: [takes 1, repeats]
    --config-: [takes 1, repeats]
    --config-dir: [takes 1, repeats]
    --config-file: [takes 1, repeats]
    --help: [takes 0]
    --listen: [takes 1]
    --output: [takes 1]
    --timeout: [takes 1, default 8]
    -h: [takes 0]
    required: []
  nova-serials replica add:
    --cancel: [takes 0]
    --conf: [takes 1, repeats]
    --confi: [takes 1, repeats]
    --config: [takes 1, repeats]
    --config-: [takes 1, repeats]
    --config-dir: [takes 1, repeats]
    --config-file: [takes 1, repeats]
    --drive: [takes 1]
    --groups-file: [takes 1]
    --help: [takes 0]
    --unlisted: [takes 0]
    --wait: [takes 0]
    -h: [takes 0]
    argument 1: [takes 1]
    required: [argument 1]
  nova-serials replica apply:
    --conf: [takes 1, repeats]
    --confi: [takes 1, repeats]
    --config: [takes 1, repeats]
    --config-: [takes 1, repeats]
    --config-dir: [takes 1, repeats]
    --config-file: [takes 1, repeats]
    --groups-file: [takes 1]
    --help: [takes 0]
    --unlisted: [takes 0]
    -h: [takes 0]
    argument 1: [takes 1]
    required: [argument 1]
  nova-serials replica check:
    --conf: [takes 1, repeats]
    --confi: [takes 1, repeats]
    --config: [takes 1, repeats]
    --config-: [takes 1, repeats]
    --config-dir: [takes 1, repeats]
    --config-file: [takes 1, repeats]
    --groups-file: [takes 1]
    --help: [takes 0]
    --unlisted: [takes 0]
    -h: [takes 0]
    argument 1: [takes 1]
    required: [argument 1]
  nova-serials replica delete:
    --conf: [takes 1, repeats]
    --confi: [takes 1, repeats]
    --config: [takes 1, repeats]
    --config-: [takes 1, repeats]
    --config-dir: [takes 1, repeats]
    --config-file: [takes 1, repeats]
    --groups-file: [takes 1]
    --help: [takes 0]
    --unlisted: [takes 0]
    -h: [takes 0]
    argument 1: [takes 1]
    argument 2: [takes 1]
    required: [argument 1, argument 2]
  nova-serials replica events:
    --column: [takes 1, repeats]
    --conf: [takes 1, repeats]
    --confi: [takes 1, repeats]
    --config: [takes 1, repeats]
    --config-: [takes 1, repeats]
    --config-dir: [takes 1, repeats]
    --config-file: [takes 1, repeats]
    --format: [takes 1, choice csv, choice json, choice table, choice value, choice yaml, default table]
    --groups-file: [takes 1]
    --help: [takes 0]
    --sort-ascending: [takes 0]
    --sort-column: [takes 1, repeats]
    --sort-descending: [takes 0]
    --unlisted: [takes 0]
    -c: [takes 1, repeats]
    -f: [takes 1, choice csv, choice json, choice table, choice value, choice yaml, default table]
    -h: [takes 0]
    argument 1: [takes 0, takes 1]
    required: []
  nova-serials replica list:
    --column: [takes 1, repeats]
    --conf: [takes 1, repeats]
    --confi: [takes 1, repeats]
    --config: [takes 1, repeats]
    --config-: [takes 1, repeats]
    --config-dir: [takes 1, repeats]
    --config-file: [takes 1, repeats]
    --format: [takes 1, choice csv, choice json, choice table, choice value, choice yaml, default table]
    --groups-file: [takes 1]
    --help: [takes 0]
    --sort-ascending: [takes 0]
    --sort-column: [takes 1, repeats]
    --sort-descending: [takes 0]
    --unlisted: [takes 0]
    -c: [takes 1, repeats]
    -f: [takes 1, choice csv, choice json, choice table, choice value, choice yaml, default table]
    -h: [takes 0]
    argument 1: [takes 0, takes 1]
    required: []
  nova-serials replica remove:
    --conf: [takes 1, repeats]
    --confi: [takes 1, repeats]
    --config: [takes 1, repeats]
    --config-: [takes 1, repeats]
    --config-dir: [takes 1, repeats]
    --config-file: [takes 1, repeats]
    --failed: [takes 0]
    --groups-file: [takes 1]
    --help: [takes 0]
    --unlisted: [takes 0]
    -h: [takes 0]
    argument 1: [takes 1]
    argument 2: [takes 0, takes 1]
    required: [argument 1]
  nova-serials replica show:
    --conf: [takes 1, repeats]
    --confi: [takes 1, repeats]
    --config: [takes 1, repeats]
    --config-: [takes 1, repeats]
    --config-dir: [takes 1, repeats]
    --config-file: [takes 1, repeats]
    --format: [takes 1, choice json, choice yaml, default yaml]
    --groups-file: [takes 1]
    --help: [takes 0]
    --unlisted: [takes 0]
    -f: [takes 1, choice json, choice yaml, default yaml]
    -h: [takes 0]
    argument 1: [takes 1]
    required: [argument 1]
  nova-serials replica start:
    --conf: [takes 1, repeats]
    --confi: [takes 1, repeats]
    --config: [takes 1, repeats]
    --config-: [takes 1, repeats]
    --config-dir: [takes 1, repeats]
    --config-file: [takes 1, repeats]
    --force: [takes 0]
    --groups-file: [takes 1]
    --help: [takes 0]
    --unlisted: [takes 0]
    -h: [takes 0]
    argument 1: [takes 0, takes 1]
    required: []
  nova-serials replica stop:
    --conf: [takes 1, repeats]
    --confi: [takes 1, repeats]
    --config: [takes 1, repeats]
    --config-: [takes 1, repeats]
    --config-dir: [takes 1, repeats]
    --config-file: [takes 1, repeats]
    --groups-file: [takes 1]
    --help: [takes 0]
    --unlisted: [takes 0]
    -h: [takes 0]
    argument 1: [takes 0, takes 1]
    required: []
  nova-serials replica watch:
    --conf: [takes 1, repeats]
    --confi: [takes 1, repeats]
    --config: [takes 1, repeats]
    --config-: [takes 1, repeats]
    --config-dir: [takes 1, repeats]
    --config-file: [takes 1, repeats]
    --groups-file: [takes 1]
    --help: [takes 0]
    --unlisted: [takes 0]
    -h: [takes 0]
    required: []
  nova-serials replica zero:
    --conf: [takes 1, repeats]
    --confi: [takes 1, repeats]
    --config: [takes 1, repeats]
    --config-: [takes 1, repeats]
    --config-dir: [takes 1, repeats]
    --config-file: [takes 1, repeats]
    --groups-file: [takes 1]
    --help: [takes 0]
    --unlisted: [takes 0]
    -h: [takes 0]
    argument 1: [takes 1]
    required: [argument 1]
  nova-serials volume create:
    --column: [takes 1, repeats]
    --conf: [takes 1, repeats]
    --confi: [takes 1, repeats]
    --config: [takes 1, repeats]
    --config-: [takes 1, repeats]
    --config-dir: [takes 1, repeats]
    --config-file: [takes 1, repeats]
    --exclusive: [takes 0]
    --format: [takes 1, choice json, choice shell, choice table, choice value, choice yaml, default table]
    --group: [takes 1]
    --groups-file: [takes 1]
    --help: [takes 0]
    --replicas: [takes 1]
    --size: [takes 1]
    --unlisted: [takes 0]
    -c: [takes 1, repeats]
    -f: [takes 1, choice json, choice shell, choice table, choice value, choice yaml, default table]
    -h: [takes 0]
    argument 1: [takes 1]
    required: [argument 1, --size, --group]
  nova-serials volume delete:
    --conf: [takes 1, repeats]
    --confi: [takes 1, repeats]
    --config: [takes 1, repeats]
    --config-: [takes 1, repeats]
    --config-dir: [takes 1, repeats]
    --config-file: [takes 1, repeats]
    --drive: [takes 1]
    --groups-file: [takes 1]
    --help: [takes 0]
    --no-wait: [takes 0]
    --unlisted: [takes 0]
    -h: [takes 0]
    argument 1: [takes 1]
    required: [argument 1]
  nova-serials volume extend:
    --column: [takes 1, repeats]
    --conf: [takes 1, repeats]
    --confi: [takes 1, repeats]
    --config: [takes 1, repeats]
    --config-: [takes 1, repeats]
    --config-dir: [takes 1, repeats]
    --config-file: [takes 1, repeats]
    --format: [takes 1, choice json, choice shell, choice table, choice value, choice yaml, default table]
    --groups-file: [takes 1]
    --help: [takes 0]
    --move: [takes 0]
    --rate: [takes 1]
    --size: [takes 1]
    --unlisted: [takes 0]
    -c: [takes 1, repeats]
    -f: [takes 1, choice json, choice shell, choice table, choice value, choice yaml, default table]
    -h: [takes 0]
    argument 1: [takes 1]
    required: [argument 1, --size]
  nova-serials volume list:
    --column: [takes 1, repeats]
    --conf: [takes 1, repeats]
    --confi: [takes 1, repeats]
    --config: [takes 1, repeats]
    --config-: [takes 1, repeats]
    --config-dir: [takes 1, repeats]
    --config-file: [takes 1, repeats]
    --format: [takes 1, choice csv, choice json, choice table, choice value, choice yaml, default table]
    --group: [takes 1]
    --groups-file: [takes 1]
    --help: [takes 0]
    --sort-ascending: [takes 0]
    --sort-column: [takes 1, repeats]
    --sort-descending: [takes 0]
    --unlisted: [takes 0]
    -c: [takes 1, repeats]
    -f: [takes 1, choice csv, choice json, choice table, choice value, choice yaml, default table]
    -h: [takes 0]
    required: []
  nova-serials volume move:
    --column: [takes 1, repeats]
    --conf: [takes 1, repeats]
    --confi: [takes 1, repeats]
    --config: [takes 1, repeats]
    --config-: [takes 1, repeats]
    --config-dir: [takes 1, repeats]
    --config-file: [takes 1, repeats]
    --drive: [takes 1]
    --format: [takes 1, choice json, choice shell, choice table, choice value, choice yaml, default table]
    --from: [takes 1]
    --groups-file: [takes 1]
    --help: [takes 0]
    --rate: [takes 1]
    --unlisted: [takes 0]
    -c: [takes 1, repeats]
    -f: [takes 1, choice json, choice shell, choice table, choice value, choice yaml, default table]
    -h: [takes 0]
    argument 1: [takes 1]
    required: [argument 1]
  nova-serials volume orphans:
    --column: [takes 1, repeats]
    --conf: [takes 1, repeats]
    --confi: [takes 1, repeats]
    --config: [takes 1, repeats]
    --config-: [takes 1, repeats]
    --config-dir: [takes 1, repeats]
    --config-file: [takes 1, repeats]
    --erase: [takes 1, takes many]
    --format: [takes 1, choice csv, choice json, choice table, choice value, choice yaml, default table]
    --help: [takes 0]
    --sort-ascending: [takes 0]
    --sort-column: [takes 1, repeats]
    --sort-descending: [takes 0]
    -c: [takes 1, repeats]
    -f: [takes 1, choice csv, choice json, choice table, choice value, choice yaml, default table]
    -h: [takes 0]
    required: []
  nova-serials volume receive:
    --conf: [takes 1, repeats]
    --confi: [takes 1, repeats]
    --config: [takes 1, repeats]
    --config-: [takes 1, repeats]
    --config-dir: [takes 1, repeats]
    --config-file: [takes 1, repeats]
    --help: [takes 0]
    -h: [takes 0]
    required: []
  nova-serials volume recreate:
    --column: [takes 1, repeats]
    --conf: [takes 1, repeats]
    --confi: [takes 1, repeats]
    --config: [takes 1, repeats]
    --config-: [takes 1, repeats]
    --config-dir: [takes 1, repeats]
    --config-file: [takes 1, repeats]
    --format: [takes 1, choice json, choice shell, choice table, choice value, choice yaml, default table]
    --groups-file: [takes 1]
    --help: [takes 0]
    --unlisted: [takes 0]
    -c: [takes 1, repeats]
    -f: [takes 1, choice json, choice shell, choice table, choice value, choice yaml, default table]
    -h: [takes 0]
    argument 1: [takes 1]
    required: [argument 1]
  nova-serials-guest:
    --help: [takes 0]
    --metadata: [takes 1, repeats]
    --sysfs: [takes 1]
    --timeout: [takes 1]
    -h: [takes 0]
    argument 1: [takes A..., choice link, choice list, choice mount, choice resolve]
    required: [argument 1]
  nova-serials-guest link:
    --directory: [takes 1, default /dev/disk/by-tag]
    --follow: [takes 1]
    --help: [takes 0]
    --metadata: [takes 1, repeats]
    --sysfs: [takes 1]
    --timeout: [takes 1]
    -h: [takes 0]
    required: []
  nova-serials-guest list:
    --format: [takes 1, choice json, choice table, default table]
    --help: [takes 0]
    --metadata: [takes 1, repeats]
    --sysfs: [takes 1]
    --timeout: [takes 1]
    -f: [takes 1, choice json, choice table, default table]
    -h: [takes 0]
    required: []
  nova-serials-guest mount:
    --help: [takes 0]
    --metadata: [takes 1, repeats]
    --sysfs: [takes 1]
    --timeout: [takes 1]
    -h: [takes 0]
    argument 1: [takes 1]
    argument 2: [takes 1]
    required: [argument 1, argument 2]
  nova-serials-guest resolve:
    --help: [takes 0]
    --metadata: [takes 1, repeats]
    --sysfs: [takes 1]
    --timeout: [takes 1]
    -h: [takes 0]
    argument 1: [takes 1]
    required: [argument 1]
entry points:
  console_scripts: [nova-serials, nova-serials-compute, nova-serials-guest, nova-serials-manage]
  nova.api.extra_spec_validators: [disk_group, disk_tag]
  nova_serials.group_backends: [host, lvm, raw]
  oslo.config.opts: [nova_serials]
  tempest.test_plugins: [nova_serials]
extra specs:
  disk_group:encrypted: ['0', '1', 'true', 'False', 'yes']
  disk_group:ephemeral: ['0', '1', '5', 'true', 'False', 'yes', a, Fast-NVMe_1.0, aaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaa]
  disk_group:exclusive: ['0', '1', 'true', 'False', 'yes']
  disk_group:replicas: ['1', '5']
  disk_group:root: ['0', '1', '5', 'true', 'False', 'yes', a, Fast-NVMe_1.0, aaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaa]
  disk_group:swap: ['0', '1', '5', 'true', 'False', 'yes', a, Fast-NVMe_1.0, aaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaa]
  disk_tag:ephemeral: ['0', '1', '5', 'true', 'False', 'yes', a, Fast-NVMe_1.0]
  disk_tag:root: ['0', '1', '5', 'true', 'False', 'yes', a, Fast-NVMe_1.0]
  disk_tag:swap: ['0', '1', '5', 'true', 'False', 'yes', a, Fast-NVMe_1.0]
monitoring:
  alerts: [NovaSerialsMetricsStale, NovaSerialsMetricsIncomplete, NovaSerialsGroupBroken, NovaSerialsGroupAlmostFull, NovaSerialsDriveFailed, NovaSerialsVolumesLost, NovaSerialsOrphanedVolumes, NovaSerialsEraseStalled,
    NovaSerialsMirrorDegraded, NovaSerialsMirrorWritesPaused, NovaSerialsMirrorRebuildStalled, NovaSerialsMirrorCheckFailed, NovaSerialsMirrorCheckOverdue, NovaSerialsMoveInterrupted]
  metrics: [nova_serials_reading_fresh, nova_serials_reading_timestamp_seconds, nova_serials_reading_duration_seconds, nova_serials_reading_complete, nova_serials_silent_disks, nova_serials_untrusted_disks,
    nova_serials_group_state, nova_serials_group_configured, nova_serials_group_size_bytes, nova_serials_group_free_bytes, nova_serials_group_available_bytes, nova_serials_group_largest_volume_bytes, nova_serials_group_empty_drives,
    nova_serials_drive_info, nova_serials_drive_state, nova_serials_drive_cordoned, nova_serials_drive_size_bytes, nova_serials_drive_free_bytes, nova_serials_drive_erase_backlog_bytes, nova_serials_drive_erase_rate_bytes_per_second,
    nova_serials_volumes, nova_serials_orphaned_volumes, nova_serials_orphaned_bytes, nova_serials_mirror_running, nova_serials_mirror_replicas, nova_serials_mirror_healthy_replicas, nova_serials_mirror_writes_paused,
    nova_serials_mirror_rebuild_progress_ratio, nova_serials_mirror_check_failed, nova_serials_mirror_check_timestamp_seconds, nova_serials_mirror_check_progress_ratio, nova_serials_mirror_check_due_timestamp_seconds,
    nova_serials_moves, nova_serials_move_running]
options:
  '[disk_groups] devices':
    choices: []
    default: '[]'
    type: List
  '[disk_groups] erase_ahead':
    choices: []
    default: 'True'
    type: Boolean
  '[disk_groups] extra_local_transports':
    choices: []
    default: '[]'
    type: List
  '[disk_groups] groups_file':
    choices: []
    default: None
    type: String
  '[disk_groups] lock_path':
    choices: []
    default: '''/run/nova-serials'''
    type: String
  '[disk_groups] node_labels':
    choices: []
    default: '[]'
    type: List
  '[grouped_disks] links_path':
    choices: []
    default: '''/run/nova-serials-disks'''
    type: String
  '[grouped_disks] receive_command':
    choices: []
    default: '''nova-serials volume receive'''
    type: String
  '[grouped_disks] snapshot_floor_mb':
    choices: []
    default: '2048'
    type: Integer
  '[grouped_disks] weight_multiplier':
    choices: []
    default: '1.0'
    type: Float
  '[replicas] check_interval_days':
    choices: []
    default: '30'
    type: Integer
  '[replicas] on_missing_replica':
    choices: [wait, start]
    default: '''wait'''
    type: String
  '[replicas] on_quorum_loss':
    choices: [continue, pause]
    default: '''continue'''
    type: String
  '[replicas] state_path':
    choices: []
    default: '''/var/lib/nova-serials'''
    type: String
  '[serials] existing_instances':
    choices: [safe, all, none]
    default: '''safe'''
    type: String
python:
  nova.virt.serials:LibvirtDriver:
    bases: [LibvirtDriver]
    required: []
  nova_serials.db.cells:Cell:
    bases: []
    required: []
  nova_serials.db.cells:Cell.reader:
    defaults: {}
    keywords: [self]
    positional: [self]
    required: [self]
  nova_serials.db.cells:Cell.write:
    defaults: {}
    keywords: [self, work]
    positional: [self, work]
    required: [self, work]
  nova_serials.db.cells:from_config:
    defaults: {with_own: 'False'}
    keywords: [conf, with_own]
    positional: [conf, with_own]
    required: [conf]
  nova_serials.db.cells:from_url:
    defaults: {}
    keywords: [url]
    positional: [url]
    required: [url]
  nova_serials.db.cells:register_opts:
    defaults: {}
    keywords: [conf]
    positional: [conf]
    required: [conf]
  nova_serials.exceptions:Error:
    bases: [Exception]
    required: []
  nova_serials.exceptions:Error.exit_code: '1'
  nova_serials.groups.backend:Backend:
    bases: [ABC]
    constructor:
      defaults: {}
      keywords: []
      positional: []
      required: []
    fields: {leftovers: set, refused: dict}
    required: [activate, add, adopt, claim, cordon, grow, mark_rival, open_for_erasing, record_erased, record_owed, release, remove, rename, repair, retire, scan, pooled]
  nova_serials.groups.backend:Backend.activate:
    defaults: {}
    keywords: [self, volume]
    overridden with: self, volume
    positional: [self, volume]
    required: [self, volume]
  nova_serials.groups.backend:Backend.add:
    defaults: {}
    keywords: [self, group, blueprint]
    overridden with: self, group, blueprint
    positional: [self, group, blueprint]
    required: [self, group, blueprint]
  nova_serials.groups.backend:Backend.adopt:
    defaults: {}
    keywords: [self, group, drives]
    overridden with: self, group, drives
    positional: [self, group, drives]
    required: [self, group, drives]
  nova_serials.groups.backend:Backend.claim:
    defaults: {}
    keywords: [self, group, disk]
    overridden with: self, group, disk
    positional: [self, group, disk]
    required: [self, group, disk]
  nova_serials.groups.backend:Backend.cordon:
    defaults: {}
    keywords: [self, group, drive, cordoned]
    overridden with: self, group, drive, cordoned
    positional: [self, group, drive, cordoned]
    required: [self, group, drive, cordoned]
  nova_serials.groups.backend:Backend.grow:
    defaults: {}
    keywords: [self, volume, parts]
    overridden with: self, volume, parts
    positional: [self, volume, parts]
    required: [self, volume, parts]
  nova_serials.groups.backend:Backend.mark_rival:
    defaults: {}
    keywords: [self, volume, rival]
    overridden with: self, volume, rival
    positional: [self, volume, rival]
    required: [self, volume, rival]
  nova_serials.groups.backend:Backend.obstacle:
    defaults: {}
    keywords: [self, group, disk, joining]
    overridden with: self, group, disk, joining
    positional: [self, group, disk, joining]
    required: [self, group, disk, joining]
  nova_serials.groups.backend:Backend.open_for_erasing:
    defaults: {}
    keywords: [self, volume]
    overridden with: self, volume
    positional: [self, volume]
    required: [self, volume]
  nova_serials.groups.backend:Backend.record_erased:
    defaults: {}
    keywords: [self, volume, parts]
    overridden with: self, volume, parts
    positional: [self, volume, parts]
    required: [self, volume, parts]
  nova_serials.groups.backend:Backend.record_owed:
    defaults: {}
    keywords: [self, group, drive, parts]
    overridden with: self, group, drive, parts
    positional: [self, group, drive, parts]
    required: [self, group, drive, parts]
  nova_serials.groups.backend:Backend.release:
    defaults: {}
    keywords: [self, group, drive]
    overridden with: self, group, drive
    positional: [self, group, drive]
    required: [self, group, drive]
  nova_serials.groups.backend:Backend.remove:
    defaults: {}
    keywords: [self, volume, erased]
    overridden with: self, volume, erased
    positional: [self, volume, erased]
    required: [self, volume, erased]
  nova_serials.groups.backend:Backend.rename:
    defaults: {}
    keywords: [self, volume, name]
    overridden with: self, volume, name
    positional: [self, volume, name]
    required: [self, volume, name]
  nova_serials.groups.backend:Backend.repair:
    defaults: {}
    keywords: [self, group]
    overridden with: self, group
    positional: [self, group]
    required: [self, group]
  nova_serials.groups.backend:Backend.retire:
    defaults: {}
    keywords: [self, volume]
    overridden with: self, volume
    positional: [self, volume]
    required: [self, volume]
  nova_serials.groups.backend:Backend.scan:
    defaults: {}
    keywords: [self, disks, names]
    overridden with: self, disks, names
    positional: [self, disks, names]
    required: [self, disks, names]
  nova_serials.groups.backend:Backend.trusts:
    defaults: {cordoned: 'False'}
    keywords: [self, drive, path, group, cordoned]
    overridden with: self, drive, path, group, cordoned
    positional: [self, drive, path, group, cordoned]
    required: [self, drive, path, group]
  nova_serials.groups.backend:Backend.wipe_leftover:
    defaults: {}
    keywords: [self, path]
    overridden with: self, path
    positional: [self, path]
    required: [self, path]
  nova_serials.groups.errors:Busy:
    bases: ['nova_serials.exceptions:Error', Exception]
    required: []
  nova_serials.groups.errors:NoSpace:
    bases: ['nova_serials.exceptions:Error', Exception]
    required: []
  nova_serials.groups.errors:Unavailable:
    bases: ['nova_serials.exceptions:Error', Exception]
    required: []
  nova_serials.groups.extents:Extent:
    bases: []
    can: [__eq__, __hash__, __lt__]
    constructor:
      defaults: {}
      keywords: [drive, start, size]
      positional: [drive, start, size]
      required: [drive, start, size]
    fields: [drive, start, size]
    required: []
  nova_serials.groups.extents:Extent.end: property
  nova_serials.groups.model:Blueprint:
    bases: []
    can: [__eq__, __hash__]
    constructor:
      defaults: {exclusive: 'False', single_drive: 'False', state: '''ready'''}
      keywords: [name, parts, exclusive, single_drive, state]
      positional: [name, parts, exclusive, single_drive, state]
      required: [name, parts]
    fields: [name, parts, exclusive, single_drive, state]
    required: []
  nova_serials.groups.model:Blueprint.size: property
  nova_serials.groups.model:Drive:
    bases: []
    can: [__eq__, __hash__]
    constructor:
      defaults: {clean: (), cordoned: 'False', failed: 'False', file_system: '''''', free: (), hardware: 'Hardware(disk='''', model='''', serial='''', wwn='''', by_path='''')', problem: None, remarks: (),
        size: '0', slots: None, start: None}
      keywords: [id, disk, size, free, clean, slots, problem, start, hardware, failed, cordoned, file_system, remarks]
      positional: [id, disk, size, free, clean, slots, problem, start, hardware, failed, cordoned, file_system, remarks]
      required: [id, disk]
    fields: [id, disk, size, free, clean, slots, problem, start, hardware, failed, cordoned, file_system, remarks]
    required: []
  nova_serials.groups.model:Drive.empty: property
  nova_serials.groups.model:ERASING: '''erasing'''
  nova_serials.groups.model:FOREIGN: '''foreign'''
  nova_serials.groups.model:Group:
    bases: []
    can: [__eq__, __hash__]
    constructor:
      defaults: {adopted: 'True', broken: None, configured: 'True', drives: (), in_directory: 'False', volumes: ()}
      keywords: [name, policy, pooled, drives, volumes, configured, adopted, broken, in_directory]
      positional: [name, policy, pooled, drives, volumes, configured, adopted, broken, in_directory]
      required: [name, policy, pooled]
    fields: [name, policy, pooled, drives, volumes, configured, adopted, broken, in_directory]
    required: []
  nova_serials.groups.model:Group.clean: property
  nova_serials.groups.model:Group.problem: property
  nova_serials.groups.model:Group.state: property
  nova_serials.groups.model:LOST: '''lost'''
  nova_serials.groups.model:READY: '''ready'''
  nova_serials.groups.model:Volume:
    bases: []
    can: [__eq__, __hash__]
    constructor:
      defaults: {erased: (), exclusive: 'False', id: '''''', remembered: 'False', reserved: 'False', single_drive: 'False', state: '''ready'''}
      keywords: [name, group, size, device, disks, parts, state, exclusive, single_drive, id, erased, reserved, remembered]
      positional: [name, group, size, device, disks, parts, state, exclusive, single_drive, id, erased, reserved, remembered]
      required: [name, group, size, device, disks, parts]
    fields: [name, group, size, device, disks, parts, state, exclusive, single_drive, id, erased, reserved, remembered]
    required: []
  nova_serials.groups.model:Volume.drives: property
  nova_serials.host.hardware:Hardware:
    bases: []
    can: [__eq__, __hash__]
    constructor:
      defaults: {by_path: '''''', disk: '''''', model: '''''', serial: '''''', wwn: ''''''}
      keywords: [disk, model, serial, wwn, by_path]
      positional: [disk, model, serial, wwn, by_path]
      required: []
    fields: [disk, model, serial, wwn, by_path]
    required: []
  nova_serials.host.sysfs:Disk:
    bases: []
    can: [__eq__, __hash__]
    constructor:
      defaults: {holders: (), links: (), local: 'True', partitions: (), read_only: 'False', remote: 'False', rotational: 'False', sector_size: '512', slaves: (), transport: '''''', virtual: 'False'}
      keywords: [name, size, sector_size, rotational, read_only, remote, virtual, links, holders, slaves, partitions, transport, local]
      positional: [name, size, sector_size, rotational, read_only, remote, virtual, links, holders, slaves, partitions, transport, local]
      required: [name, size]
    fields: [name, size, sector_size, rotational, read_only, remote, virtual, links, holders, slaves, partitions, transport, local]
    required: []
  nova_serials.host.sysfs:Disk.aliases: property
  nova_serials.host.sysfs:Disk.path: property
  nova_serials.objects.disk_mapping:DiskMapping:
    bases: [VersionedObject]
    fields: {boot_index: IntegerField, delete_on_termination: BooleanField, destination_type: StringField, device_name: StringField, device_type: StringField, disk_bus: StringField, guest_format: StringField,
      id: IntegerField, image_id: StringField, instance_uuid: UUIDField, no_device: BooleanField, snapshot_id: StringField, source_type: StringField, tag: StringField, uuid: UUIDField, volume_id: StringField,
      volume_size: IntegerField}
    required: []
  nova_serials.objects.disk_mapping:DiskMapping.create:
    defaults: {}
    keywords: [self]
    positional: [self]
    required: [self]
  nova_serials.objects.disk_mapping:DiskMapping.destroy:
    defaults: {}
    keywords: [self]
    positional: [self]
    required: [self]
  nova_serials.objects.disk_mapping:DiskMapping.get_by_id:
    defaults: {}
    keywords: [cell, mapping_id]
    positional: [cell, mapping_id]
    required: [cell, mapping_id]
  nova_serials.objects.disk_mapping:DiskMapping.get_by_uuid:
    defaults: {}
    keywords: [cell, uuid]
    positional: [cell, uuid]
    required: [cell, uuid]
  nova_serials.objects.disk_mapping:DiskMapping.save:
    defaults: {}
    keywords: [self]
    positional: [self]
    required: [self]
  nova_serials.objects.disk_mapping:DiskMappingList:
    bases: [ObjectListBase]
    fields: {objects: ListOfObjectsField}
    required: []
  nova_serials.objects.disk_mapping:DiskMappingList.by_instance:
    defaults: {}
    keywords: [self]
    positional: [self]
    required: [self]
  nova_serials.objects.disk_mapping:DiskMappingList.get_by_instance_uuid:
    defaults: {}
    keywords: [cell, instance_uuid]
    positional: [cell, instance_uuid]
    required: [cell, instance_uuid]
  nova_serials.objects.disk_mapping:DiskMappingList.get_by_instance_uuids:
    defaults: {}
    keywords: [cell, instance_uuids]
    positional: [cell, instance_uuids]
    required: [cell, instance_uuids]
  nova_serials.scheduler.filters:DiskGroupFilter:
    bases: [BaseHostFilter]
    required: []
  nova_serials.scheduler.weights:DiskGroupWeigher:
    bases: [BaseHostWeigher]
    required: []
  nova_serials.virt.block_device:add_serials:
    defaults: {}
    keywords: [block_device_info]
    positional: [block_device_info]
    required: [block_device_info]
  nova_serials.virt.block_device:get_block_device_info:
    defaults: {}
    keywords: [instance, bdms]
    positional: [instance, bdms]
    required: [instance, bdms]
  nova_serials.virt.block_device:get_root_disk:
    defaults: {}
    keywords: [block_device_info]
    positional: [block_device_info]
    required: [block_device_info]
runs:
  nova-serials db contract: {exit code: 1}
  nova-serials db contract --sql: {exit code: 0}
  nova-serials db contract --undo: {exit code: 0}
  nova-serials db expand: {exit code: 0}
  nova-serials db migrate --connection {no_database}: {exit code: 2}
  nova-serials db migrate --dry-run -f json:
    exit code: 0
    json:
      each: {cell: str, cell_uuid: str, failed: bool, found: int, would_migrate: int}
  nova-serials db migrate --max-count 0: {exit code: 127}
  nova-serials db migrate --max-count 1 -f json:
    exit code: 1
    json:
      each: {cell: str, cell_uuid: str, failed: bool, found: int, migrated: int}
  nova-serials db migrate -f json:
    exit code: 0
    json:
      each: {cell: str, cell_uuid: str, failed: bool, found: int, migrated: int}
  nova-serials db status --connection {no_database}: {exit code: 1}
  nova-serials db status -f json:
    exit code: 0
    json:
      each: {cell: str, cell_uuid: str, next_step: str, phase: str, rows_left: int}
  nova-serials disk adopt {server} -f json:
    exit code: 0
    json:
      each: {action: str, disk: str, instance: str, serial: str}
  nova-serials disk adopt {stranger}: {exit code: 1}
  nova-serials disk audit --libvirt-uri {host_with_other_serial} -f json:
    exit code: 2
    json:
      each: {bus: str, detail: str, disk: str, instance: str, next_serial: str, serial: str, status: str}
  nova-serials disk audit --libvirt-uri {host_without_serial} -f json:
    exit code: 1
    json:
      each: {bus: str, detail: str, disk: str, instance: str, next_serial: str, serial: null, status: str}
  nova-serials disk audit --libvirt-uri {host} -f json:
    exit code: 0
    json:
      each: {bus: str, detail: null, disk: str, instance: str, next_serial: str, serial: str, status: str}
  nova-serials disk audit --libvirt-uri {no_host}: {exit code: 3}
  nova-serials disk audit --no-such-flag: {exit code: 3}
  nova-serials disk find {serial} -f json:
    exit code: 0
    json:
      each: {cell: str, disk: str, group: null, host: str, instance: str, project: null, serial: str, server_name: null, server_state: str, size: null, state: str, tag: str}
  nova-serials disk find {stranger}: {exit code: 1}
  nova-serials disk list {server} -f json:
    exit code: 0
    json:
      each: {bus: str, by_id: str, device: null, disk: str, group: null, host: str, project: null, serial: str, server_name: null, server_state: str, size: null, state: str, tag: str}
  nova-serials disk list {stranger}: {exit code: 1}
  nova-serials disk repair {server} --libvirt-uri {host} --dry-run -f json:
    exit code: 0
    json:
      each: {action: str, disk: str, instance: str, serial: str}
  nova-serials disk repair {stranger} --no-domain: {exit code: 1}
  nova-serials doctor --config-file {other_driver} -f json:
    exit code: 1
    json:
      each: {check: str, detail: str, status: str}
  nova-serials doctor --no-such-flag: {exit code: 2}
  nova-serials doctor -f json:
    exit code: 0
    json:
      each: {check: str, detail: str, status: str}
  nova-serials flavor check -f json:
    exit code: 1
    json:
      each: {fix: str, id: str, name: str, problem: str}
  nova-serials flavor specs: {exit code: 2}
  nova-serials flavor specs --disk 1: {exit code: 1}
  nova-serials flavor specs --disk 1 --ephemeral 1 --swap 1 {every_wish} -f json:
    exit code: 0
    json: {'disk_group:ephemeral': str, 'disk_group:exclusive': str, 'disk_group:replicas': str, 'disk_group:root': str, 'disk_group:swap': str, 'resources:CUSTOM_DISK_GROUP_B': str, 'resources:CUSTOM_DISK_GROUP_FAST_1_A': str,
      'resources:DISK_GB': str}
  nova-serials group adopt nothing: {exit code: 1}
  nova-serials group apply -f json:
    exit code: 0
    json:
      each: {action: null, disk: null, group: null, reason: null, size: null}
  nova-serials group convert -f json:
    exit code: 0
    json:
      diskScanInterval: str
      diskSelector:
        each:
          name: str
          nodeLabel: str
          policy: str
          re: {each: str}
          rotational: bool
      schedulerStrategy: str
  nova-serials group cordon nothing: {exit code: 1}
  nova-serials group drain image --dry-run -f json:
    exit code: 1
    json:
      each: {name: str, reason: str, result: str, server: null, size: int, to: null}
  nova-serials group drain nothing: {exit code: 1}
  nova-serials group list --all-hosts -f json:
    exit code: 0
    json:
      each: {age: int, cell: str, degraded_mirrors: int, empty_disks: int, free: int, host: str, largest: int, lost_volumes: int, name: str, offered: bool, policy: str, state: str, to_erase: int, total: int}
  nova-serials group list -f json:
    exit code: 0
    json:
      each: {disks: int, empty_disks: int, free: int, largest: int, name: str, policy: str, state: str, total: int, volumes: int}
  nova-serials group plan -f json:
    exit code: 0
    json:
      each: {action: null, disk: null, group: null, reason: null, size: null}
  nova-serials group release nothing: {exit code: 1}
  nova-serials group show -f json:
    exit code: 0
    json:
      each:
        by_path: null
        cordoned: bool
        disk: str
        erase_rate: null
        erase_time_left: null
        free: int
        group: str
        id: str
        layout: str
        model: null
        serial: null
        servers: {each: null}
        size: int
        smart: str
        state: str
        to_erase: int
        volumes: {each: str}
        wwn: null
  nova-serials group show nothing: {exit code: 1}
  nova-serials group uncordon nothing: {exit code: 1}
  nova-serials group validate --groups-file {no_file}: {exit code: 1}
  nova-serials group validate -f json:
    exit code: 0
    json:
      each:
        name: str
        node_label: str
        on_this_host: bool
        policy: str
        re: {each: str}
  nova-serials guest user-data --mount scratch: {exit code: 2}
  nova-serials guest user-data --mount scratch:/scratch: {exit code: 0}
  nova-serials host install --root {root} -f json:
    exit code: 0
    json:
      each: {backup: null, file: str, result: str}
  nova-serials host uninstall --root {root} -f json:
    exit code: 0
    json:
      each: {backup: null, file: str, result: str}
  nova-serials metrics: {exit code: 0}
  nova-serials no such command: {exit code: 2}
  nova-serials replica add nothing: {exit code: 1}
  nova-serials replica apply {no_file}: {exit code: 1}
  nova-serials replica check nothing: {exit code: 1}
  nova-serials replica delete nothing nothing: {exit code: 1}
  nova-serials replica events -f json:
    exit code: 0
    json:
      each: {count: int, message: str, reason: str, time: str, type: str, volume: str}
  nova-serials replica list -f json:
    exit code: 0
    json:
      each: {disk: null, group: str, id: str, phase: str, progress: null, size: int, state: str, volume: str}
  nova-serials replica remove nothing --failed: {exit code: 1}
  nova-serials replica show mirror -f json:
    exit code: 0
    json:
      apiVersion: str
      kind: str
      metadata: {name: str, resourceVersion: str, uid: str}
      spec:
        consistencyFactor: int
        desiredReplicationFactor: int
        replicaDetails:
          knownReplicas: {AAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAA: str}
        replicationFactor: int
      status:
        capacity: int
        device: null
        group: str
        lastCheck: null
        phase: str
        replicaDetails:
          knownReplicas: {AAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAA: str}
        replicaStatuses:
          each: {disk: null, drive: str, rebuildProgress: null, replicaId: str, state: str}
        replicasDiffer: bool
        writesPaused: bool
  nova-serials replica show nothing: {exit code: 1}
  nova-serials replica start nothing: {exit code: 1}
  nova-serials replica stop nothing: {exit code: 1}
  nova-serials volume create data --group fast --size 1M -f json:
    exit code: 0
    json: {device: str, disk: str, exclusive: bool, group: str, name: str, replicas: null, server: null, server_disk: null, size: int, state: str}
  nova-serials volume create data --group fast --size 2M: {exit code: 1}
  nova-serials volume delete nothing: {exit code: 1}
  nova-serials volume extend data --size 2M -f json:
    exit code: 0
    json: {device: str, disk: str, exclusive: bool, group: str, name: str, replicas: null, server: null, server_disk: null, size: int, state: str}
  nova-serials volume extend nothing --size 2M: {exit code: 1}
  nova-serials volume list -f json:
    exit code: 0
    json:
      each: {device: null, disk: str, exclusive: bool, group: str, name: str, replicas: null, server: null, server_disk: null, server_name: null, size: int, state: str}
  nova-serials volume move data -f json:
    exit code: 0
    json: {device: str, disk: str, exclusive: bool, group: str, name: str, replicas: null, server: null, server_disk: null, size: int, state: str}
  nova-serials volume orphans --erase data: {exit code: 1}
  nova-serials volume orphans -f json:
    exit code: 0
    json:
      each: {disk: null, group: null, instance: null, name: null, reason: null, size: null, state: null}
  nova-serials volume recreate data -f json:
    exit code: 0
    json: {device: str, disk: str, exclusive: bool, group: str, name: str, replicas: null, server: null, server_disk: null, size: int, state: str}
  nova-serials-guest link --directory {links}: {exit code: 0}
  nova-serials-guest list -f json:
    exit code: 0
    json:
      each:
        device: str
        serial: str
        tags: {each: str}
  nova-serials-guest no-such-command: {exit code: 2}
  nova-serials-guest resolve nothing: {exit code: 1}
  nova-serials-guest resolve root: {exit code: 0}
tempest:
  ids: ['nova_serials.tempest_plugin.test_serials.LocalDiskSerialsTest.test_local_disks_have_serials[id-adb3fbaa-eca1-416f-8453-1a2251582132]', 'nova_serials.tempest_plugin.test_serials.LocalDiskSerialsTest.test_metadata_of_tagged_disks_matches_the_guest[id-974a06af-febc-4102-90df-e4f296571d20]']
  options:
    '[service_available] nova_serials':
      choices: []
      default: 'True'
      type: Boolean
