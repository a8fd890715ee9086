"""Runs an action in a fork of this process, which dies before one of its file operations."""

import itertools
import os
import signal
import sys
import traceback
import warnings

from merlin.loader.storage import atomic

_EVENTS = ("open", "os.rename", "os.remove", "os.rmdir", "os.mkdir", "os.link", "os.utime")


def forked(action):
    """Starts `action` in a child, and returns a function that waits for its status."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Of the threads that other tests have left.
        child = os.fork()
    if child:
        return lambda: os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    try:
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(120)
        action()
        os._exit(0)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)


def dies_at(number, action):
    """Whether `action` came as far as its file operation of that number, and was killed there."""

    def doomed():
        seen = itertools.count()

        def count(event, arguments):
            only_reads = event == "open" and not arguments[2] & (os.O_CREAT | os.O_TRUNC)
            if event in _EVENTS and not only_reads and next(seen) == number:
                os.kill(os.getpid(), signal.SIGKILL)

        sys.addaudithook(count)
        action()

    status = forked(doomed)()
    assert status in (0, -signal.SIGKILL)
    return status != 0


def check_every_kill(save_old, save_new, load, root):
    """After a kill anywhere in `save_new`, `load` gives the old or the new. A save then tidies."""
    save_new()
    new = load()
    save_old()
    old, seen, tidy = load(), [], _count_files(root)
    assert old != new
    for number in itertools.count():
        if not dies_at(number, save_new):
            break
        seen.append([old, new].index(load()))
        save_old()
        assert load() == old
        assert not list(root.rglob("*.partial"))
        assert _count_files(root) == tidy
    assert load() == new
    assert seen == sorted(seen)
    assert set(seen) == {0, 1}


def _count_files(root):
    return sum(path.is_file() for path in root.rglob("*"))


def without_exchange(monkeypatch):
    """As on a network file system, or another system than Linux."""
    monkeypatch.setattr(atomic, "_RENAMEAT2", None)
