"""tools/demo --replicas: cStor's example of going from three to two."""

import json
import pathlib
import sys
import tempfile

import yaml

from tests.rigs.drives import library
from tests.rigs.guests import writer
from tests.rigs.kernel import kernel
from tests.rigs.kernel import mirrors

_NAME = 'demo-vol'
_FACTORS = (
    'desiredReplicationFactor',
    'replicationFactor',
    'consistencyFactor',
)


def run(progress, as_json):
    """Run the example in a guest, print it, and return the exit status."""
    with tempfile.TemporaryDirectory() as directory:
        disks = [
            kernel.Disk.blank(pathlib.Path(directory, name), 64 * mirrors.MiB)
            for name in 'abc'
        ]
        progress('Booting a kernel with md and three blank drives')
        with kernel.Machine(disks) as machine:
            progress('Mirroring a volume, and removing a replica under writes')
            outcome = json.loads(machine.run(mirrors.module(__name__)).stdout)
    return show(outcome, as_json)


def show(outcome, as_json):
    problems = mismatches(outcome)
    if as_json:
        verdict = {'ok': not problems, **outcome, 'mismatches': problems}
        print(json.dumps(verdict, indent=2))
    else:
        for step in outcome['steps']:
            print(f'$ {step["command"]}\n{step["output"]}')
        print(
            f'{outcome["acknowledged_writes"]} writes were acknowledged '
            f'meanwhile, and {outcome["lost_writes"]} were lost.'
        )
    for problem in problems:
        print(f'Mismatch: {problem}', file=sys.stderr)
    return 1 if problems else 0


def mismatches(outcome):
    spec, status = outcome['after']['spec'], outcome['after']['status']
    known = dict(outcome['before']['spec']['replicaDetails']['knownReplicas'])
    del known[outcome['removed']]
    failed = [step['command'] for step in outcome['steps'] if step['status']]
    checks = {
        'the factors are not all 2': [spec[f] for f in _FACTORS] == [2, 2, 2],
        'the spec and the status do not know the two others': (
            spec['replicaDetails']
            == status['replicaDetails']
            == {'knownReplicas': known}
        ),
        'acknowledged writes were lost': not outcome['lost_writes'],
        f'only the early delete should fail, not {failed}': len(failed) == 1,
    }
    return [problem for problem, holds in checks.items() if not holds]


def _in_guest():
    host = mirrors.Host('/var/tmp/demo')
    host.groups.apply()
    file = pathlib.Path('/var/tmp/edited.yaml')
    steps = []

    def command(line):
        status, out, err = host.cli(*line.split())
        typed = f'nova-serials {line}'
        steps.append({'command': typed, 'status': status, 'output': out + err})
        return out

    where = f'--group {mirrors.GROUP} --size 16M'
    command(f'volume create {_NAME} {where} --replicas 3')
    found = library.mirror(host.door, _NAME)
    leaving, guid = found.spec.known[1]
    with writer.Writer(found.device) as guest:
        before = command(f'replica show {_NAME} -f yaml')
        command(f'replica delete {_NAME} {leaving}')
        edited = yaml.safe_load(before)
        edited['spec']['desiredReplicationFactor'] = 2
        del edited['spec']['replicaDetails']['knownReplicas'][leaving]
        file.write_text(yaml.safe_dump(edited))
        changes = (
            '-  desiredReplicationFactor: 3\n+  desiredReplicationFactor: 2\n'
            f"-      {leaving}: '{guid}'\n"
        )
        steps.append(
            {'command': f'edit {file}', 'status': 0, 'output': changes}
        )
        command(f'replica apply {file}')
        after = command(f'replica show {_NAME} -f yaml')
        command(f'replica delete {_NAME} {leaving}')
        command(
            f'replica events {_NAME} -f value -c type -c reason -c message'
        )
        outcome = {
            'before': yaml.safe_load(before),
            'removed': leaving,
            'after': yaml.safe_load(after),
            'steps': steps,
            'acknowledged_writes': guest.acknowledged,
            'lost_writes': len(guest.lost()),
        }
        print(json.dumps(outcome))


if __name__ == '__main__':
    _in_guest()
