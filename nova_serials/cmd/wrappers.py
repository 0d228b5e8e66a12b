"""What the commands that wrap one of Nova's share."""

import sys


def introduce(text: str) -> None:
    """Say what the wrapper adds, ahead of the help that Nova prints."""
    if {'-h', '--help'}.intersection(sys.argv[1:]):
        print(text, flush=True)


def read_files_of(program: str) -> None:
    """Add the files that oslo.config finds only under Nova's own name."""
    # Not before Nova has had its chance to monkey-patch.
    from oslo_config import cfg

    given = {argument.partition('=')[0] for argument in sys.argv[1:]}
    arguments: list[str] = []
    needed = False
    for flag, suffix in (
        ('--config-file', '.conf'),
        ('--config-dir', '.conf.d'),
    ):
        if flag not in given:
            ours = cfg.find_config_files('nova', extension=suffix)
            novas = cfg.find_config_files('nova', program, suffix)
            needed |= not set(novas) <= set(ours)
            arguments += (f'{flag}={p}' for p in dict.fromkeys(novas + ours))
    if needed:
        # The defaults come first, as they do in oslo.config.
        sys.argv[1:1] = arguments
