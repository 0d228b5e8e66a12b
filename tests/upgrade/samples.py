"""The stored samples: ``releases/<release>/<kind>/``.

Each has its drives in ``drives.tar.xz``, and in ``sample.json`` all else that
the release stored, with what the release itself said of it.
"""

import base64
import errno
import json
import os
import pathlib
import subprocess
import tarfile

DIRECTORY = pathlib.Path(__file__).with_name('releases')
MIB = 1 << 20
#: Stands for the path of a group's directory.
GROUP_PATH = '@DIRECTORY@'


def releases(kind):
    found = sorted(path.parent.name for path in DIRECTORY.glob(f'*/{kind}'))
    assert found, f'{DIRECTORY} has no sample of {kind}'
    return found


def load(release, kind, directory):
    """Unpack the drives; return the sample, and each drive's image."""
    stored = DIRECTORY / release / kind
    with tarfile.open(stored / 'drives.tar.xz') as archive:
        archive.extraction_filter = getattr(tarfile, 'data_filter', None)
        archive.extractall(directory)
        images = {n: pathlib.Path(directory, n) for n in archive.getnames()}
    return json.loads((stored / 'sample.json').read_text()), images


def state_text(sample):
    """Return the host's files, which are stored in base64."""
    files = sample.get('state', {})
    return {name: base64.b64decode(data) for name, data in files.items()}


def with_path(sample, old, new):
    """Return the host's files, as if a directory were at another path."""
    return {
        name: base64.b64encode(
            data.replace(os.fsencode(old), os.fsencode(new))
        ).decode()
        for name, data in state_text(sample).items()
    }


def save_drives(directory, images):
    """Store images as they are now, under their drives' names."""
    for name, image in images.items():
        with open(directory / name, 'xb') as file:
            file.truncate(image.stat().st_size)
        copy(image, directory / name)
    subprocess.run(
        [
            *('tar', '--create', '--sparse', '--xz', '--remove-files'),
            *('--owner=0', '--group=0', '--numeric-owner', '--mtime=@0'),
            *('--file=drives.tar.xz', *images),
        ],
        cwd=directory,
        check=True,
    )


def save(directory, sample):
    (directory / 'sample.json').write_text(json.dumps(sample, indent=1) + '\n')


def chunks(image):
    """Yield each MiB of a sparse file that is not zeros, after its offset."""
    with open(image, 'rb', buffering=0) as file:
        offset = 0
        while True:
            try:
                offset = file.seek(offset, os.SEEK_DATA) // MIB * MIB
            except OSError as error:
                if error.errno == errno.ENXIO:
                    return
                raise
            data = os.pread(file.fileno(), MIB, offset)
            if data != bytes(len(data)):
                yield offset, data
            offset += MIB


def copy(image, blank):
    with open(blank, 'r+b') as file:
        for offset, data in chunks(image):
            file.seek(offset)
            file.write(data)
        file.flush()
        os.fsync(file.fileno())


def find(image, text):
    """Return the offset of each MiB that holds a text."""
    return [offset for offset, data in chunks(image) if text.encode() in data]
