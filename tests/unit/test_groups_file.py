import json
import pathlib
import textwrap

import pytest
import yaml

from nova_serials.cmd import main
from nova_serials.groups import errors
from nova_serials.groups import model
from nova_serials.groups.config import document
from nova_serials.groups.config import groupsfile

YAML = """\
diskSelector:
  - name: bulk
    re:
      - sd[b-f]
      - sd[m-o]
    policy: LVM
    nodeLabel: rack=a
  - name: Fast
    re: [nvme*]
    policy: RAW
diskScanInterval: "60"
schedulerStrategy: binpack
"""
JSON = json.dumps(yaml.safe_load(YAML), indent=2)
EXPECTED = model.GroupsFile(
    (
        model.GroupSpec('bulk', 'LVM', ('sd[b-f]', 'sd[m-o]'), 'rack=a'),
        model.GroupSpec('Fast', 'RAW', ('nvme*',)),
    ),
    60,
    'binpack',
)
MERGED = """\
x-templates:
  - &lvm {policy: LVM, nodeLabel: rack=a, re: [wrong]}
  - &raw {<<: *lvm, Policy: RAW, nodeLabel: ""}
defaults: &defaults
  diskScanInterval: 60
  schedulerStrategy: spreadout
diskSelector:
  - name: bulk
    re: ["sd[b-f]", "sd[m-o]"]
    <<: *lvm
  - &self
    <<: [*self, *raw, *lvm]
    name: Fast
    re: nvme*
schedulerStrategy: binpack
<<: *defaults
"""
OLD = """\
{"diskSelector": ["loop+", "vd+"], "diskScanInterval": "300",
 "diskGroupPolicy": "type", "schedulerStrategy": "spradout"}
"""


def config_map(content):
    head = 'kind: ConfigMap\ndata:\n  config.json: |-\n'
    return head + textwrap.indent(content, '    ')


FORMS = {
    'yaml': YAML,
    'json': JSON,
    'compact json': json.dumps(json.loads(JSON), separators=(',', ':')),
    'json with tabs': JSON.replace('  ', '\t'),
    'json with a comment': JSON.replace('\n', '\n // note: x\n', 1),
    'json after a comment': f'// the "rack"\n\n// it\'s 4\n{JSON}',
    'json with tabs after a #': '# rack\n---\n' + JSON.replace('  ', '\t'),
    'json with comments in its lines': '/* a\n * b */ '
    + JSON.replace('"LVM",', '"LVM", // "slow').replace(': [', ': /**/ ['),
    'config map': config_map(JSON),
    'config map with a comment': config_map(f'// rack\n{JSON}'),
    'entry of a config map': config_map(JSON).partition('data:\n')[2],
    'entry as a mapping': 'config.json:\n' + textwrap.indent(YAML, '  '),
    'merged': MERGED,
    'config map in json': json.dumps({'data': {'config.json': JSON}}),
    'manifests': f'kind: Namespace\n---\n{config_map(JSON)}\n---\n',
    'list': json.dumps({'items': [{'data': {'config.json': JSON}}]}),
    'helm': 'image: x\nconfig:\n' + textwrap.indent(YAML, '  '),
    'plural': YAML.replace('diskSelector', 'diskSelectors'),
    'number': YAML.replace('"60"', '60'),
    'letter case': YAML.replace('policy: RAW', 'POLICY: raw')
    .replace('diskSelector', 'DiskSelector')
    .replace('binpack', 'BinPack'),
    'spaces': JSON.replace('"RAW"', '" RAW "')
    .replace('"name"', '"name "')
    .replace('rack=a', 'rack = a')
    .replace('nvme*', '\xa0nvme* '),
    'one pattern': YAML.replace('[nvme*]', 'nvme*'),
}
SAVINGS = {
    'utf-8': lambda text: text.encode(),
    'bom and crlf': lambda text: text.replace('\n', '\r\n').encode(
        'utf-8-sig'
    ),
    'cr': lambda text: text.replace('\n', '\r').encode(),
    'utf-16': lambda text: text.encode('utf-16'),
    'utf-16-be, no bom': lambda text: text.encode('utf-16-be'),
    'utf-16-le, no bom': lambda text: text.encode('utf-16-le'),
    'utf-16-be': lambda text: f'\ufeff{text}'.encode('utf-16-be'),
    'utf-32': lambda text: text.encode('utf-32'),
    'utf-32-be': lambda text: f'\ufeff{text}'.encode('utf-32-be'),
    'utf-32-le, no bom': lambda text: text.encode('utf-32-le'),
    'cp1252, no-break spaces': lambda text: text.replace(' ', '\xa0').encode(
        'cp1252'
    ),
    # Two of its bytes are a control character in UTF-8.
    'shift jis': lambda text: text.encode() + '\n# 二つの'.encode('sjis'),
    'bom, and a stray byte': lambda text: (
        text.encode('utf-8-sig') + b'\n# caf\xe9'
    ),
    'trailing blanks': lambda text: text.replace('\n', ' \t\n').encode(),
    'cp1252': lambda text: (text + '\n# caf\xe9').encode('cp1252'),
}


@pytest.fixture
def path(tmp_path):
    return tmp_path / 'groups.yaml'


@pytest.fixture
def load(path):
    def write_and_load(content):
        is_text = isinstance(content, str)
        path.write_bytes(content.encode() if is_text else content)
        return groupsfile.load(str(path))

    return write_and_load


@pytest.mark.parametrize('form', FORMS)
def test_every_form_reads_the_same_however_it_was_saved(load, form):
    for saving, save in SAVINGS.items():
        assert load(save(FORMS[form])) == EXPECTED, saving


@pytest.mark.parametrize(
    ('old', 'new', 'message'),
    [
        ('Fast', 'BULK', 'line 8: duplicate group name BULK, first used on'),
        ('nodeLabel', 'Policy', 'line 7: duplicate key "Policy"'),
        ('nodeLabel', 'nodeLable', 'line 7: unknown key .* use nodeLabel$'),
        ('diskSelector', 'diskSelecter', 'line 1: unknown key "diskSelecter"'),
        ('schedulerStrategy', 'diskSelectors', 'line 12: duplicate key'),
        (
            'RAW',
            'ZFS',
            'line 10: unknown policy "ZFS" .* use HOST or LVM or RAW or RBD',
        ),
        ('    policy: RAW\n', '', 'line 8: the group has no policy'),
        ('    re: [nvme*]\n', '', 'line 8: group Fast has no re'),
        ('policy: RAW', '<<: RAW', 'line 10: "<<" merges only mappings'),
        ('policy: RAW', '<<: {polcy: RAW}', 'line 10: unknown key "polcy"'),
        ('policy: RAW', '<<: {}\n    <<: {}', r'line 11: .*\[\*a, \*b\]'),
        ('policy: RAW', '<<: *raw', 'line 10: .* undefined alias'),
        ('nodeLabel:', 'label: &a', 'line 7: unknown key "label"'),
        ('Strategy:', 'Stratgy: &a', 'line 12: .* use schedulerStrategy$'),
        ('schedulerStrategy', 'extra', 'line 12: unknown key "extra"'),
        (YAML, f'/* open\n{JSON}', 'not valid YAML or JSON'),
        (YAML, f'/* a\nb */{JSON}'.replace('RAW', 'x'), 'line 18: unknown'),
        ('[nvme*]', '[" "]', 'line 9: pattern "" .* is empty'),
        ('m-o', 'h-g', 'line 5: .* bad character range h-g'),
        ('nvme*', '"(?a)(?u)x"', 'line 9: .* not a valid regular'),
        ('nvme*', 'x' * 257, 'line 9: .* longer than 256'),
        ('    policy: RAW', '\tpolicy: RAW', 'line 10: .* indent with spaces'),
        ('RAW', 'RAW\n    iops:100', 'line 11: .* space after the colon'),
        ('RAW', 'RAW\n    bandwidth: 1.500M', 'line 11: .* thousands'),
        ('Fast', '../x', 'line 8: invalid group name'),
        ('Fast', '[a]', 'line 8: name must be a single value'),
        ('rack=a', 'a b', 'line 7: invalid nodeLabel'),
        ('"60"', '-1', 'line 11: diskScanInterval is "-1"'),
        ('binpack', 'best', 'line 12: unknown schedulerStrategy'),
        ('[nvme*]', '[nvme*', 'line 10: not valid YAML or JSON'),
        ('Fast', 'F\x07', 'line 8: .* control character'),
        ('Fast', '"\\UFFFFFFFF"', 'impossible escape'),
        ('Fast', '[' * 1000, 'nested too deeply'),
        (YAML, '# nothing\n', 'is empty'),
        (YAML, f'```yaml\n{YAML}```', 'line 1: .* Markdown fence'),
        (YAML, 'text', 'line 1: the settings must be a mapping'),
        (YAML, 'diskSelector: [sd*]', 'lists patterns, not groups'),
        (YAML, f'{YAML}---\n{YAML}', 'line 14: a second set'),
        (YAML, config_map(JSON.replace('RAW', 'x')), 'line 20: unknown pol'),
        (YAML, '#' * (document.MAX_BYTES + 1), 'larger than 256 KiB'),
    ],
    ids=lambda value: value[:20],
)
def test_a_fault_is_named_with_its_place(load, path, old, new, message):
    with pytest.raises(errors.InvalidGroupsFile, match=message) as error:
        load(YAML.replace(old, new))
    assert str(error.value).startswith(str(path))
    assert '\n' not in str(error.value)


def test_a_byte_of_a_code_page_is_not_dropped_from_a_value(load):
    with pytest.raises(errors.InvalidGroupsFile, match=r'name "caf.xe9"'):
        load(YAML.replace('Fast', 'caf\xe9').encode('cp1252'))


def test_what_looks_like_a_comment_in_a_pattern_stays(load):
    found = ('a // b', '/* c */', '/dev/x/*', '/dev//y')
    text = """{diskSelector: [{name: g, policy: raw, # it's
        re: ["%s", '%s', %s, %s]}]} // end"""
    assert load(text % found).groups[0].patterns == found


@pytest.mark.parametrize('empty', ['[]', '', '""', 'null'])
def test_an_empty_re_is_a_group_with_no_patterns(load, empty):
    file = load(YAML.replace('[nvme*]', empty))
    assert file.groups[1] == model.GroupSpec('Fast', 'RAW', ())
    assert 'line 9: group Fast claims no new disk' in file.warnings[0]
    assert load(json.dumps(groupsfile.dump(file))).groups == file.groups


def test_merges_that_multiply_are_read_once_each(load):
    lines = ['m0: &m0 {policy: RAW}']
    for n in range(60):
        lines.append(f'm{n + 1}: &m{n + 1} {{<<: [*m{n}, *m{n}, *m{n}]}}')
    lines.append(YAML.replace('policy: RAW', '<<: *m60'))
    assert load('\n'.join(lines)) == EXPECTED


def test_merging_has_a_limit(load):
    chain = ''.join(f'- &m{n + 1} {{<<: *m{n}}}\n' for n in range(600))
    with pytest.raises(errors.InvalidGroupsFile, match='more than 1024 keys'):
        load(f'chain:\n- &m0 {{}}\n{chain}<<: *m600\n{YAML}')


def test_scalars_stay_text(load):
    (group,) = load('diskSelector: [{name: no, re: 010, policy: lvm}]').groups
    assert (group.name, group.patterns) == ('no', ('010',))


@pytest.mark.parametrize(
    ('written', 'directory', 'warning'),
    [
        ('re: ["/srv/a+ (b"]', '/srv/a+ (b', ''),
        ('re: //srv//a/', '/srv/a', ''),
        ('re: []', '/opt/carina-hostpath', ''),
        ('', '/opt/carina-hostpath', ''),
        ('re: [/a, /b]', '/a', 'only its first directory'),
        ('re: [srv]', None, 'absolute path'),
        ('re: [/dev/sdb]', None, 'of a directory'),
        ('re: [""]', None, 'absolute path'),
        ('re: [/a/..]', None, 'absolute path'),
        ('re: ["/a\\0"]', None, 'Group Fast is left out'),
    ],
)
def test_a_host_group_names_a_directory(load, written, directory, warning):
    text = YAML.replace('RAW', 'host').replace('re: [nvme*]', written)
    file = load(text)
    spec = model.GroupSpec('Fast', 'HOST', (), places=(directory,))
    assert file.groups == (EXPECTED.groups[0], *[spec] * bool(directory))
    assert [warning in each for each in file.warnings] == [True] * bool(
        warning
    )


def test_the_old_form_is_two_groups_told_apart_by_rotation(load):
    file = load(config_map(OLD))
    assert file.groups == (
        model.GroupSpec('hdd', 'LVM', ('loop+', 'vd+'), rotational=True),
        model.GroupSpec('ssd', 'LVM', ('loop+', 'vd+'), rotational=False),
    )
    assert file.strategy == 'spreadout'
    assert 'deprecated' in file.warnings[0]


@pytest.fixture
def command(path, capsys, monkeypatch):
    monkeypatch.setattr('logging.root.handlers', [])
    monkeypatch.setattr('logging.root.level', 30)

    def run(*argv):
        assert main.main(['group', *argv, f'--groups-file={path}']) == 0
        return capsys.readouterr().out

    return run


@pytest.mark.parametrize('form', ['yaml', 'json'])
@pytest.mark.parametrize('content', [OLD, YAML])
def test_convert_loses_nothing(load, command, content, form):
    before = load(content)
    after = load(command('convert', '-f', form))
    assert (after.groups, after.warnings) == (before.groups, ())
    assert groupsfile.dump(after) == groupsfile.dump(before)


def test_validate_lists_the_groups(load, command):
    load(YAML)
    assert json.loads(command('validate', '-f', 'json'))[1] == {
        'name': 'Fast',
        'policy': 'RAW',
        're': ['nvme*'],
        'node_label': None,
        'on_this_host': True,
    }


def test_the_sample_is_the_default_group():
    etc = pathlib.Path(__file__).parents[2] / 'etc'
    file = groupsfile.load(str(etc / 'disk-groups.yaml.sample'))
    assert file.groups == (model.GroupSpec('defaultGroup', 'LVM', ('sd*',)),)


@pytest.mark.parametrize(
    ('label', 'applies'),
    [('', True), ('a', True), ('a=1', True), ('a=2', False), ('b', False)],
)
def test_node_labels(label, applies):
    spec = model.GroupSpec('g', 'RAW', ('x',), label)
    assert groupsfile.applies(spec, {'a': '1'}) is applies
