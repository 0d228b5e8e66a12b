"""The tool and the user data for Windows, in real PowerShell on Linux."""

from importlib import resources
import json

import pytest

from nova_serials import guest
from nova_serials.cmd import main
from tests.rigs.guests import guest_cases
from tests.rigs.guests.guest_cases import A
from tests.rigs.guests.guest_cases import B
from tests.rigs.guests.guest_cases import disk

TOOL = resources.files('nova_serials.etc') / 'guest/nova-serials-guest.ps1'
SIZE = (3 << 20) + 512
# Prints the commands that a script uses, and the syntax that 5.1 lacks.
SURVEY = """
$tokens = $problems = $null
$tree = [Management.Automation.Language.Parser]::ParseFile(
    $args[0], [ref] $tokens, [ref] $problems)
$problems
$tokens.Kind -match '^(AndAnd|OrOr|Question|Ampersand.+|Clean)'
$nodes = $tree.FindAll({ $true }, $true)
$own = ($nodes | Where-Object { $_.GetType().Name -like 'FunctionDef*' }).Name
$nodes | Where-Object { $_.GetType().Name -eq 'CommandAst' } |
    Where-Object { $_.GetCommandName() -notin $own + $null } | ForEach-Object {
        $_.GetCommandName()
        @($_.CommandElements.ParameterName) -ne $null -replace '^', '-'
    }
"""
IN_5_1 = """
Add-PartitionAccessPath -AccessPath Add-Type -AssemblyName -TypeDefinition
Convert-Path -LiteralPath ConvertTo-Json -InputObject -Depth ForEach-Object
Format-Volume -Partition -FileSystem -Confirm Get-Disk -Number Get-Partition
Get-Volume Initialize-Disk -PartitionStyle Join-Path New-Partition -DiskNumber
-UseMaximumSize Set-Disk -IsOffline -IsReadOnly Set-Partition -NewDriveLetter
Sort-Object Where-Object
"""


def call(*words, disks=(), partitions=(), volumes=(), script=TOOL, **options):
    return {
        'script': script,
        'words': [f'={word}' for word in words],
        'options': options,
        'disks': disks,
        'partitions': partitions,
        'volumes': volumes,
    }


def showing(*serials):
    return [{'Number': n, 'SerialNumber': s} for n, s in enumerate(serials)]


def partition(number=1, **details):
    return {'DiskNumber': 0, 'PartitionNumber': number, **details}


def refusal(result, code=1):
    assert (result.code, result.out, result.changes) == (code, '', [])
    assert result.err.removesuffix('\n').isprintable()
    return result.err


@pytest.fixture
def service():
    with guest_cases.service() as httpd:
        yield httpd


@pytest.fixture
def config_drive(tmp_path):
    def make(*devices):
        file = tmp_path / 'drive' / guest.DOCUMENT
        file.parent.mkdir(parents=True)
        file.write_text(guest_cases.document(devices))
        return {'FileSystemLabel': 'CONFIG-2', 'Path': tmp_path / 'drive'}

    return make


@pytest.fixture
def user_data(tmp_path, capsys):
    def make(*options):
        assert main.main(['guest', 'user-data', '--windows', *options]) == 0
        script = tmp_path / 'user-data.ps1'
        script.write_text(capsys.readouterr().out, 'ascii')
        return script

    return make


@pytest.mark.parametrize('name', guest_cases.CASES)
def test_the_shared_cases(windows, service, name):
    case = guest_cases.CASES[name]
    service.serve(*case.devices)
    machine = {'disks': showing(*case.shown), 'Metadata': service.url}

    listing, *results = windows(
        [
            call('list', Format='json', **machine),
            *(call('resolve', tag, **machine) for tag in case.answers),
        ]
    )

    assert listing.code == 0, listing.err
    assert json.loads(listing.out) == [
        {'number': number, 'serial': serial, 'tags': tags}
        for number, (serial, tags) in enumerate(case.rows)
    ]
    for answer, result in zip(case.answers.values(), results, strict=True):
        if isinstance(answer, str):
            assert answer in refusal(result)
        else:
            assert (result.code, result.out) == (0, str(answer)), result.err


def test_bad_input_gets_one_line(windows, tmp_path):
    for number, (content, _) in enumerate(guest_cases.BAD_DOCUMENTS):
        (tmp_path / str(number)).write_bytes(content)
    words = [words for _, words in guest_cases.BAD_DOCUMENTS]
    usage = [[], ['link'], ['resolve'], ['list', 'a'], ['mount', 'a', '/a']]

    results = windows(
        [call('list', Metadata=str(n)) for n in range(len(words))]
        + [call(*line) for line in usage]
    )

    for expected, result in zip(words, results, strict=False):
        assert expected in refusal(result)
    for result in results[len(words) :]:
        assert 'Give "list"' in refusal(result, 2)


def test_the_first_source_that_answers(windows, service, config_drive):
    drive = config_drive(disk(A, 'a', '\x1b[2J'), disk('c', 'gone'))
    machine = {
        'disks': showing(A, B),
        'volumes': [{'FileSystemLabel': 'data'}, drive],
    }
    # Through this proxy the handler would see a whole URL, and fail.
    environment = {
        'NOVA_SERIALS_METADATA': f'{service.url} config-drive',
        'http_proxy': service.url,
    }
    service.serve(disk(B, 'a'))
    (fresh,) = windows([call('resolve', 'a', **machine)], **environment)
    service.answer = lambda out: out.write(
        b'HTTP/1.0 302 Found\r\nLocation: /elsewhere\r\n\r\n'
    )
    table, none, two, secret = windows(
        [
            call('list', **machine),
            call('list'),
            call('list', volumes=[drive, drive]),
            call('list', Metadata=service.url.replace('//', '//a:s3cret@')),
        ],
        **environment,
    )

    assert fresh.out == '1'
    assert [line.split() for line in table.out.splitlines()] == [
        ['NUMBER', 'SERIAL', 'TAGS'],
        ['0', A, r'\u001b[2J,a'],
        ['1', B, '-'],
    ]
    assert '"gone" (serial c) is not attached' in table.err
    assert 'status 302; config-drive: there is none' in refusal(none)
    assert 'all labelled config-2' in refusal(two)
    assert 's3cret' not in refusal(secret)


def test_the_time_out_holds_against_a_trickle(windows, service):
    with guest_cases.trickling(service):
        (result,) = windows([call('list', Metadata=service.url, Timeout=0.3)])
    assert 'no answer in 0.3 s' in refusal(result)


def test_only_a_disk_of_zeros_is_formatted(windows, config_drive, tmp_path):
    volumes = [config_drive(disk(A, 'a'))]
    contents = {
        'blank': bytes(SIZE),
        'last': bytes(SIZE - 1) + b'x',
        'short': bytes(SIZE - 512),
    }
    for name, content in contents.items():
        (tmp_path / name).write_bytes(content)

    def mount(path='S:', partitions=(), file='blank', style='GPT', **details):
        details |= {'Path': tmp_path / file, 'PartitionStyle': style}
        return call(
            *('mount', 'a', path),
            disks=[{'Number': 0, 'SerialNumber': A, 'Size': SIZE, **details}],
            partitions=partitions,
            volumes=volumes,
        )

    on_s = partition(AccessPaths=['s:\\'])
    refusals = {
        'holds data': mount(style='RAW', file='last'),
        'end of the stream': mount(style='RAW', file='short'),
        'Could not find': mount(style='RAW', file='unreadable'),
        'has 0 partitions': mount(),
        'has 2 partitions': mount(partitions=[partition(1), partition(2)]),
        'Windows runs from': mount(partitions=[partition()], IsBoot=True),
        'Another disk': mount('S:', [partition(), on_s | {'DiskNumber': 1}]),
        # Somebody has set the disk up while it was read.
        'guest: Refused': mount(style='RAW') | {'failing': 'Initialize-Disk'},
        # The config drive has the letter.
        'Refused': mount('D:', [partition()]) | {'failing': 'Set-Partition'},
    }

    blank, used, again, *refused = windows(
        [
            mount(style='RAW', IsOffline=True),
            mount('C:\\my [data]', [partition()]),
            mount(partitions=[on_s]),
            *refusals.values(),
        ]
    )

    assert blank.changes == [
        'Set-Disk 0 IsOffline',
        'Set-Disk 0 IsReadOnly',
        'Initialize-Disk 0 GPT',
        'New-Partition 0',
        'Format-Volume 0 2 NTFS',
        'Set-Partition 0 2 S',
    ], blank.err
    assert used.changes == ['Add-PartitionAccessPath 0 1 C:\\my [data]\\']
    assert (blank.code, used.code, again.code, again.changes) == (0, 0, 0, [])
    for words, result in zip(refusals, refused, strict=True):
        assert words in refusal(result)


def test_the_user_data_installs_and_mounts(
    windows, service, user_data, tmp_path
):
    tags = ["-it's $(exit 7) `n", '\u2019; exit 7; \u2018é😀']
    service.serve(disk(A, tags[0]), disk(B, tags[1]))
    script = user_data(
        f'--metadata={service.url}',
        '--mount=absent:A:',
        f'--mount={tags[0]}:S:\\',
        f"--mount={tags[1]}:C:\\é $x's",
    )
    partitions = [partition(), partition(DiskNumber=1)]

    (result,) = windows(
        [call(script=script, disks=showing(A, B), partitions=partitions)]
    )

    assert result.changes == [
        "Add-PartitionAccessPath 1 1 C:\\é $x's\\",
        'Set-Partition 0 1 S',
    ], result.err
    assert 'No disk has the tag "absent"' in result.err
    assert result.code == 1
    installed = tmp_path / 'Program Files/nova-serials' / TOOL.name
    assert installed.read_bytes() == TOOL.read_bytes()


def test_both_keep_to_the_syntax_and_commands_of_5_1(
    pwsh, user_data, tmp_path
):
    survey = tmp_path / 'survey.ps1'
    survey.write_text(SURVEY)
    scripts = TOOL, user_data('--mount=é:S:', '--metadata=config-drive')

    used = {word for each in scripts for word in pwsh(survey, each).split()}

    assert used == set(IN_5_1.split())
    assert TOOL.read_bytes().isascii()
