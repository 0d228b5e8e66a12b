"""PowerShell 7, which is downloaded into the cache on the first use."""

import json
import os
import pathlib
import shutil
import subprocess
import types

import pytest

from tests.rigs.kernel import kernel_package


def _download(prefix):
    if not shutil.which('micromamba'):
        raise RuntimeError(
            'micromamba is missing, and PowerShell 7 comes from conda-forge: '
            'install micromamba on the PATH'
        )
    kernel_package.run(
        *('micromamba', 'create', '--yes', '--quiet', '--prefix', prefix),
        # The downloads go away with the scratch directory.
        *('--root-prefix', prefix.with_name('downloads')),
        *('--override-channels', '--channel', 'conda-forge', 'powershell=7'),
    )


@pytest.fixture
def pwsh(tmp_path):
    """Run a script in the test's directory, and return its output."""
    base = kernel_package.cached('powershell-7', _download)

    def run(script, *arguments, **environment):
        result = subprocess.run(
            [
                *(base / 'bin/pwsh', '-NoProfile', '-NonInteractive'),
                *('-File', script, *arguments),
            ],
            cwd=tmp_path,
            env={
                'PATH': f'{base}/bin:{os.defpath}',
                'HOME': str(tmp_path),
                'ProgramFiles': str(tmp_path / 'Program Files'),
                'DOTNET_ROOT': str(base / 'lib/dotnet'),
                'POWERSHELL_TELEMETRY_OPTOUT': '1',
                'POWERSHELL_UPDATECHECK': 'Off',
                # No default leads out of the test's own directory.
                'NOVA_SERIALS_METADATA': 'config-drive',
                **environment,
            },
            capture_output=True,
            text=True,
        )
        assert (result.returncode, result.stderr) == (0, '')
        return result.stdout

    return run


@pytest.fixture
def windows(pwsh, tmp_path):
    """Make several calls in one PowerShell, which is slow to start."""

    def run(calls, **environment):
        file = tmp_path / 'calls.json'
        file.write_text(json.dumps(list(calls), default=str))
        script = pathlib.Path(__file__).with_name('windows.ps1')
        results = json.loads(pwsh(script, file, **environment))
        return [types.SimpleNamespace(**result) for result in results]

    return run
