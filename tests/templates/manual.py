"""The files that the manual has operators copy."""

import pathlib
import re
import textwrap

from oslo_config import cfg

from nova_serials import conf

DOCS = pathlib.Path(__file__).parents[2] / 'docs'
_BLOCK = re.compile(r'^( *)\.\. code-block::.*\n((?:\n|\1 .*\n)+)', re.M)


def block(page, start):
    """Return the page's one code block that begins with these words."""
    found = _BLOCK.findall((DOCS / f'{page}.rst').read_text())
    texts = (textwrap.dedent(text).strip() + '\n' for _, text in found)
    (text,) = (text for text in texts if text.startswith(start))
    return text


def parse(path):
    """Read a nova.conf, with our options and those of Nova's that we set."""
    config = cfg.ConfigOpts()
    conf.register_opts(config)
    config.register_opts([cfg.StrOpt('compute_driver')])
    config.register_opts(
        [
            cfg.MultiStrOpt('available_filters'),
            cfg.ListOpt('enabled_filters'),
            cfg.ListOpt('weight_classes'),
        ],
        'filter_scheduler',
    )
    config([], default_config_files=[str(path)], default_config_dirs=[])
    return config


def scheduler_options(directory):
    """Return what the page for hosts without a deployment tool sets."""
    path = directory / 'plain.conf'
    path.write_text(block('install', '[filter_scheduler]'))
    return dict(parse(path).filter_scheduler)
