"""The disk cache's files: their limits, and what damage does to them."""

import os
import random
import shutil
import stat
from concurrent.futures import ThreadPoolExecutor

import pytest

from camshaft.workers.disk.folder import WRITES_PER_DAY, Folder
from camshaft.workers.disk.segments import Segments

SIZE = 1000
LIMIT = 4 << 20


def open_segments(path, identity="ours", limit=LIMIT, size=SIZE):
    folder = Folder(path, limit)
    folder.trim()
    segments = Segments(folder, identity, size)
    segments.load_tables()
    return segments


def key_of(number):
    return (number + 1).to_bytes(34)


def write(segments, numbers):
    for number in numbers:
        segments.record[:] = random.Random(number).randbytes(len(segments.record))
        segments.write(key_of(number))


def readable(segments, numbers):
    """Whatever can be read must be right."""
    found = []
    for number in numbers:
        if segments.read(key_of(number)):
            assert segments.record == random.Random(number).randbytes(len(segments.record))
            found.append(number)
    return found


def bytes_used(path):
    return sum(max(file.stat().st_size, 512 * file.stat().st_blocks) for file in path.iterdir())


def test_records_come_back_and_are_private(kv_folder):
    write(open_segments(kv_folder), range(40))
    assert readable(open_segments(kv_folder), range(50)) == list(range(40))
    assert stat.S_IMODE(kv_folder.stat().st_mode) == 0o700
    assert {stat.S_IMODE(file.stat().st_mode) for file in kv_folder.iterdir()} == {0o600}


def test_no_damage_is_misread(kv_folder):
    write(open_segments(kv_folder), range(8))
    [file] = kv_folder.glob("*.kv")
    whole, rng = file.read_bytes(), random.Random(0)
    for place in [*range(0, 8 * 42, 5), *rng.sample(range(700, 8000), 50)]:
        damaged = bytearray(whole)
        damaged[place] ^= 1 << rng.randrange(8)
        file.write_bytes(damaged)
        assert len(readable(open_segments(kv_folder), range(300))) == 7
    for length in (0, 41, 700, len(whole) // 2):
        file.write_bytes(whole[:length])
        assert not readable(open_segments(kv_folder), range(8))


def test_another_engines_file_is_not_read_even_under_our_name(kv_folder):
    write(open_segments(kv_folder, "theirs"), range(3))
    assert not open_segments(kv_folder).places
    [file] = kv_folder.glob("*.kv")
    file.rename(kv_folder / file.name.replace("theirs", "ours"))
    assert not readable(segments := open_segments(kv_folder), range(3))
    assert len(segments.lost) == 3


def test_the_folder_can_be_deleted_at_any_moment(kv_folder):
    write(segments := open_segments(kv_folder), range(20))
    shutil.rmtree(kv_folder)
    write(segments, range(20, 22))
    assert set(segments.lost) == set(map(key_of, range(20)))
    assert readable(segments, range(22)) == [20, 21]


def test_two_writers_stay_within_the_limit_together(kv_folder):
    writers = [open_segments(kv_folder, name, size=100_000) for name in "ab"]
    (kv_folder / "notes.txt").touch()

    def fill(segments):
        for number in range(60):
            write(segments, [number])
            with segments._folder._lock():
                assert bytes_used(kv_folder) <= LIMIT

    with ThreadPoolExecutor() as threads:
        list(threads.map(fill, writers))
    assert bytes_used(kv_folder) > 0.9 * LIMIT
    open_segments(kv_folder, limit=LIMIT // 4)
    assert bytes_used(kv_folder) <= LIMIT // 4 and (kv_folder / "notes.txt").exists()


def test_the_segment_that_was_read_last_is_deleted_last(kv_folder):
    write(segments := open_segments(kv_folder, size=1_000_000), range(4))
    for age, file in enumerate(sorted(kv_folder.glob("*.kv"))):
        os.utime(file, (age, age))
    assert readable(segments, [0])
    write(segments, [4])
    assert segments.lost == [key_of(1)]


def test_the_daily_allowance_outlives_a_restart(kv_folder, monkeypatch):
    monkeypatch.setattr("time.time", lambda: 0.0)
    for number in range(WRITES_PER_DAY * LIMIT // 1_000_042):
        write(open_segments(kv_folder, size=1_000_000), [number])
    with pytest.raises(OSError, match="allowance"):
        write(segments := open_segments(kv_folder, size=1_000_000), [0])
    monkeypatch.setattr("time.time", lambda: 86_400.0)
    write(segments, [0])
    assert readable(segments, [0])


def test_a_nearly_full_disk_is_left_alone(kv_folder, monkeypatch):
    usage = shutil.disk_usage("/")._replace(free=1 << 29)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    with pytest.raises(OSError, match="nearly full"):
        write(open_segments(kv_folder), [0])
