"""The rules for the tags that a flavor gives."""

from hypothesis import given
from hypothesis import strategies as st
import pytest

from nova_serials import guest
from nova_serials.identity import record as records
from nova_serials.identity import tags
from tests.rigs.released import released_record

RESIZE = '7b0f6c1e-52d3-4a8e-9c47-0d1e2f3a4b5c'
PLAIN = dict.fromkeys(['disk', 'disk.eph0', 'disk.swap', 'disk.rescue'])
ROOT_KEY = 'nova_serials_tag:root'


def specs(**by_role):
    return {f'disk_tag:{role}': tag for role, tag in by_role.items()}


SPECS = specs(root='os', ephemeral='scratch', swap='paging')
GIVEN = {'disk': 'os', 'disk.eph0': 'scratch', 'disk.swap': 'paging'}


@pytest.mark.parametrize(
    ('wrong', 'cause'),
    [
        (specs(root=''), 'Invalid tag'),
        (specs(root=None), 'Invalid tag'),
        (specs(root='a,b'), 'Invalid tag'),
        (specs(root='../a'), 'Invalid tag'),
        (specs(root='a' * 61), 'Invalid tag'),
        (specs(**{'ro\not': 'a'}), 'Unknown extra spec'),
        (specs(root='a', ephemeral='a'), 'clashes with'),
        (specs(root='a', ephemeral='a-part1'), 'clashes with'),
    ],
)
def test_a_bad_spec_is_named_and_spoils_no_other(wrong, cause):
    extra_specs = wrong | specs(swap='paging') | {'hw:x': 'a/b'}

    found = tags.problems(extra_specs)

    assert found.keys() == wrong.keys()
    assert all(cause in line and '\n' not in line for line in found.values())
    assert tags.from_specs(extra_specs) == {'swap': 'paging'}


@pytest.mark.parametrize('tag', ['x' * 60, ' é\n', 'a;tag=b', ';resize=1'])
def test_the_stored_form_keeps_any_tag_and_is_no_part_of_the_record(tag):
    items = tags.to_store(PLAIN, specs(root=tag), {}, RESIZE)

    assert items == {ROOT_KEY: f'v=1;resize={RESIZE};tag={tag}'}
    assert len(items[ROOT_KEY]) <= 255
    assert tags.load(items) == {'root': (tag, RESIZE)}
    assert released_record.read(items) == {}
    assert not ROOT_KEY.startswith(records.KEY_PREFIXES)


@pytest.mark.parametrize(
    ('own', 'volumes', 'changes'),
    [
        ({}, [None, 'other', 'os-partner'], {}),
        ({'disk': 'mine'}, [], {'disk': 'mine'}),
        ({'disk': 'scratch'}, [], {'disk': 'scratch', 'disk.eph0': None}),
        ({}, ['scratch', 'os-part2'], {'disk': None, 'disk.eph0': None}),
        ({'disk.eph1': None}, [], {'disk.eph0': None}),
        (
            {'disk.eph0': 'logs', 'disk.eph1': None},
            [],
            {'disk.eph0': 'logs', 'disk.eph1': 'scratch'},
        ),
    ],
)
def test_the_tenants_tags_win(own, volumes, changes):
    stored = tags.to_store(PLAIN, SPECS, {})

    assert tags.resolve(PLAIN | own, volumes, stored) == {
        name: tag for name, tag in (GIVEN | changes).items() if tag
    }


def test_a_resize_tags_only_untagged_disks_and_its_revert_undoes_that():
    first = tags.to_store({'disk': None}, SPECS, {})
    assert first == {ROOT_KEY: 'v=1;tag=os'}
    grown = dict.fromkeys(['disk', 'disk.local', 'disk.swap'])
    other = specs(root='new', ephemeral='data', swap='os')

    both = first | tags.to_store(grown, other, first, RESIZE)

    assert tags.resolve(grown, [], both) == {
        'disk': 'os',
        'disk.local': 'data',
    }
    assert tags.gained_in(RESIZE, both) == ['nova_serials_tag:ephemeral']
    assert tags.gained_in(RESIZE.replace('7', '8'), both) == []


@pytest.mark.parametrize(
    ('value', 'replaced'),
    [('v=2;tag=a', False), ('v=1;tag=a/b', True), ('', True), (None, True)],
)
def test_only_a_damaged_value_is_replaced(value, replaced):
    stored = {ROOT_KEY: value}

    assert tags.unreadable(stored) == [ROOT_KEY]
    assert tags.resolve(PLAIN, [], stored) == {}
    assert (ROOT_KEY in tags.to_store(PLAIN, SPECS, stored)) == replaced


TAGS = st.sampled_from(['a', 'b', 'c', 'a-part1'])


@given(
    own=st.dictionaries(
        st.sampled_from(['disk', 'disk.eph0', 'disk.eph1', 'disk.swap']),
        st.none() | TAGS,
    ),
    volume=st.none() | TAGS,
    stored=st.dictionaries(st.sampled_from(tags.ROLES), TAGS),
)
def test_a_default_costs_the_guest_no_link(own, volume, stored):
    def links(local):
        tagged = local | ({'volume': volume} if volume else {})
        matches = guest.Matches(
            [guest.Entry(name, (tag,)) for name, tag in tagged.items()],
            [guest.Disk(name, name, {'1': f'{name}p1'}) for name in tagged],
        )
        made, problems = guest.plan_links(matches)
        return made.items(), len(problems)

    items = {tags.KEY_PREFIX + r: f'v=1;tag={t}' for r, t in stored.items()}
    before, problems_before = links(tags.resolve(own, [volume], {}))
    after, problems_after = links(tags.resolve(own, [volume], items))

    assert before <= after
    assert problems_before == problems_after
