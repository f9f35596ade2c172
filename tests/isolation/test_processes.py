"""However an analysis ends, nothing of the program is left."""

import signal
import subprocess
import sys

import psutil
import pytest

from tests.isolation.isolated import KERNELS, LEVELS, command, run, scratches

LINGERS = """
    import os, time
    open("results", "w").close()
    if not os.fork():  # a daemon, which leaves its parent and its session
        os.setsid()
        if os.fork():
            os._exit(0)
        print("ready", flush=True)
    time.sleep(600)
"""


def started(folder, level):
    """A caller, whose keeper runs a program that lingers; and all the processes below that caller."""
    (folder / "results").write_text("mine")
    words = [sys.executable, "-c", "import subprocess, sys; subprocess.run(sys.argv[1:])"]
    caller = subprocess.Popen([*words, *command(folder, LINGERS, level)], cwd=folder, stdout=subprocess.PIPE)
    assert [caller.stdout.readline() for _ in range(2)][1] == b"ready\n"
    return caller, psutil.Process(caller.pid).children(recursive=True)


@pytest.mark.parametrize("level", LEVELS)
def test_when_the_caller_is_killed_all_ends(folder, level):
    caller, processes = started(folder, level)
    caller.send_signal(signal.SIGKILL)
    assert caller.communicate(timeout=60)[0] == b""  # each of them holds the pipe open
    assert len(processes) >= 3
    assert (folder / "results").read_text() == "mine"
    assert not scratches()


@pytest.mark.parametrize("level", KERNELS[:2])
def test_when_the_keeper_is_killed_all_ends_and_the_next_one_clears_its_scratch(folder, level):
    caller, (keeper, *_) = started(folder, level)
    keeper.kill()
    caller.communicate(timeout=60)
    assert (folder / "results").read_text() == "mine"
    assert len(scratches()) == 1
    assert run(folder, "print(open('results').read())", level) == ["mine"]


@pytest.mark.parametrize("level", KERNELS)
def test_spawned_children_share_the_programs_files_and_queues(folder, level):
    code = """
        import multiprocessing, subprocess, sys
        from pathlib import Path
        def child(queue):
            queue.put(Path("by the parent").read_text())
        if __name__ == "__main__":
            Path("by the parent").write_text("seen")
            context = multiprocessing.get_context("spawn")
            context.Process(target=child, args=(queue := context.Queue(),)).start()
            subprocess.run([sys.executable, "-c", "open('/usr/by the child', 'w').write('too')"], env={})
            print(queue.get(timeout=60), Path("/usr/by the child").read_text())
    """
    assert run(folder, code, level) == ["seen too"]


@pytest.mark.parametrize("level", KERNELS)
def test_a_program_cannot_signal_the_users_other_processes(folder, level):
    with subprocess.Popen(["sleep", "60"]) as other:
        assert run(folder, f"import os; print(os.system('kill {other.pid} 2>/dev/null') != 0)", level) == ["True"]
        assert other.poll() is None
        other.kill()
