"""A program sees its own writes as under plain Python, and nobody else does."""

import os
import random
import sqlite3
import subprocess
import sys

import h5py
import numpy as np
import pytest

from tests.isolation.isolated import KERNELS, LANDLOCK, LEVELS, NAMESPACES, command, run, scratches, snapshot

NAMES = "a b.txt new d d/a d/new d/e d/e/a d/e/../a empty empty/a link far far/a dangling".split()
IN_PYTHON = [
    "Path({p}).write_text({text})",
    "open({p}, 'a').write({text})",
    "open({p}, 'x').write({text})",
    "open({p}, 'r+b', 0).write(b'!')",
    "open({p}).read()",
    "os.write(os.open({p}, os.O_WRONLY | os.O_CREAT), b'?')",
    "os.truncate({p}, 2)",
    "os.remove({p})",
    "os.rmdir({p})",
    "os.mkdir({p})",
    "os.makedirs({p} + '/x/y', exist_ok=True)",
    "os.rename({p}, {q})",
    "os.replace({p}, {q})",
    "os.symlink('b.txt', {p})",
    "os.readlink({p})",
    "os.chmod({p}, 0o750)",
    "os.utime({p}, (5, 5)) or os.path.getmtime({p})",
    "shutil.rmtree({p})",
    "shutil.copy2({p}, {q}) and None",
    "shutil.move({p}, {q}) and None",
    "sorted(os.listdir({p}))",
    "sorted(x.name for x in Path({p}).glob('*'))",
    "(os.path.exists({p}), os.path.islink({p}), os.path.isdir({p}))",
    "fcntl.flock(open({p}), fcntl.LOCK_EX)",
    "mmap.mmap(os.open({p}, os.O_RDWR), 1).write(b'#')",
    "bz2.open({p}, 'w').close() or os.truncate({p}, 0)",
    "pickle.loads(pickle.dumps(os.remove))({p})",
    "type('Reader', (), dict(opener=open))().opener({p}).read()",
    "in_fork(lambda: Path({p}).write_text({text}))",
]
IN_A_PYTHON_CHILD = ["call(sys.executable, '-c', 'import os, sys; os.rename(*sys.argv[1:])', {p}, {q})"]
NATIVE = [
    "libc.unlink(os.fsencode({p}))",
    "libc.truncate(os.fsencode({p}), 0)",
    "libc.chmod(os.fsencode({p}), 0o700)",
    "libc.write(libc.creat(os.fsencode({p}), 0o644), b'native', 6)",
    "libc.mkdir(os.fsencode({p}), 0o755)",
    "call('rm', '-rf', {p})",
    "call('mv', {p}, {q})",
    "call('touch', {p})",
    "call('sh', '-c', 'echo more >> ' + {p})",
    "call('cat', {p})",
]
START = """
import bz2, ctypes, fcntl, mmap, os, pickle, shutil, stat, subprocess, sys
from pathlib import Path
libc = ctypes.CDLL(None)
def call(*words):
    done = subprocess.run(words, capture_output=True)
    return done.returncode, done.stdout
def in_fork(work):
    if not os.fork():
        try:
            work()
        finally:
            os._exit(0)
    os.wait()
def attempt(code):
    try:
        print(code, repr(eval(code)))
    except (OSError, ValueError) as error:
        print(code, "fails", type(error).__name__ if "rename" not in code and "replace" not in code else "")
"""
END = """
for folder, folders, files in sorted(os.walk(".")):
    for path in sorted(os.path.join(folder, name) for name in folders + files):
        print(path, oct(os.lstat(path).st_mode), os.path.isfile(path) and open(path).read())
"""


def fill(folder):
    for name in ("a", "b.txt", "d/a", "d/e/a", "../outside/a"):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(f"the user's {name}")
    (folder / "empty").mkdir()
    for name, target in {"link": "d/a", "far": folder.parent / "outside", "dangling": "nowhere"}.items():
        (folder / name).symlink_to(target)


def program(seed, kinds, folder):
    draw = random.Random(seed)

    def path():
        return repr(draw.choice(("", "", f"{folder}/")) + draw.choice(NAMES))

    calls = (draw.choice(kinds).format(p=path(), q=path(), text=repr(f"text {at}")) for at in range(120))
    return START + "".join(f"attempt({call!r})\n" for call in calls) + END


@pytest.mark.parametrize("seed", range(int(os.environ.get("SEEDS", 3))))
@pytest.mark.parametrize("level", LEVELS)
def test_drawn_operations_give_what_a_plain_run_gives(folder, level, seed):
    kinds = IN_PYTHON + IN_A_PYTHON_CHILD * (level != "python") + NATIVE * level.startswith("namespaces")
    fill(folder)
    code, outside = program(seed, kinds, folder), snapshot(folder.parent / "outside")
    seen = run(folder, code, level)
    assert snapshot(folder.parent / "outside") == outside
    assert seen == subprocess.check_output([sys.executable, "-c", code], cwd=folder, text=True).splitlines()


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("level", [LANDLOCK])
def test_drawn_native_operations_change_nothing(folder, level, seed):
    fill(folder)
    assert run(folder, program(seed, IN_PYTHON + 3 * NATIVE, folder), level)


@pytest.mark.parametrize("level", LEVELS)
def test_databases_arrays_locks_and_shared_memory(folder, level):
    np.save(folder / "old.npy", np.zeros(4))
    with h5py.File(folder / "old.h5", "w") as file:
        file["x"] = [1, 2]
    database = sqlite3.connect(folder / "runs.db")  # it stays open, so that its last row is in the log beside it
    database.executescript("pragma journal_mode=wal; create table runs(x); insert into runs values(42)")
    code = f"""
        import h5py, multiprocessing, numpy as np, os, sqlite3, tempfile
        from multiprocessing import shared_memory
        os.chdir("/")
        with sqlite3.connect("{folder}/runs.db") as database:
            database.execute("insert into runs values(7)")
        print(sqlite3.connect("file:{folder}/runs.db?mode=ro", uri=True).execute("select sum(x) from runs").fetchone())
        with h5py.File("{folder}/old.h5", "r+") as file:
            file["x"][0] = 5
        h5py.File("{folder}/new.h5", "w").close()
        print(h5py.File("{folder}/old.h5")["x"][:], os.path.exists("{folder}/new.h5"))
        np.load("{folder}/old.npy", mmap_mode="r+")[1] = 3
        print(np.load("{folder}/old.npy"))
        with tempfile.NamedTemporaryFile(dir="{folder}") as file, tempfile.TemporaryDirectory(dir="{folder}"):
            print(len([name for name in os.listdir("{folder}") if name.startswith("tmp")]))
        value, block = multiprocessing.Value("i", 0), shared_memory.SharedMemory("floodmark-{os.getpid()}", True, 8)
        def child():
            with value.get_lock():
                value.value = (same := shared_memory.SharedMemory(block.name)).buf[0] + 1
        block.buf[0] = 8
        (process := multiprocessing.get_context("fork").Process(target=child)).start()
        process.join()
        print(value.value, flush=True)
        os._exit(0)
    """
    assert run(folder, code, level)[:5] == ["(49,)", "[5 2] True", "[0. 3. 0. 0.]", "2", "9"]
    assert not os.path.exists(f"/dev/shm/floodmark-{os.getpid()}")  # noqa: PTH110


@pytest.mark.parametrize("level", LEVELS)
def test_a_large_file_is_changed_without_a_copy(folder, level):
    """Each file is larger than all the scratch space, and has no holes."""
    size = 12 * 2**20
    np.save(folder / "x.npy", np.ones(size, "uint8"))
    for name in ("data", "log"):
        (folder / name).write_bytes(b"." * size)
    with h5py.File(folder / "x.h5", "w") as file:
        file["x"] = np.ones(size, "uint8")
    with sqlite3.connect(folder / "x.db") as database:
        database.execute(f"create table t as select randomblob({size}) as x")
    code = """
        import h5py, numpy as np, os, psutil, sqlite3
        with open("data", "r+b") as file:
            file.seek(2**18 - 1)
            file.write(b"ab")
        os.pwrite(os.open("data", os.O_RDWR), b"c", 2**18 + 1)
        print(open("data", "rb").read()[2**18 - 2 :][:5], np.memmap("data", mode="r")[2**18])
        with open("log", "a") as file:
            print("end", file=file)
        print(os.path.getsize("log") - os.path.getsize("data"), open("log").read()[-5:-1])
        np.load("x.npy", mmap_mode="r+")[7] = 9
        print(np.load("x.npy", mmap_mode="r")[6:9], np.load("x.npy")[6:9])
        with h5py.File("x.h5", "a") as file:
            file["x"][1], file["y"] = 5, [8]
        print(h5py.File("x.h5")["x"][:3], h5py.File("x.h5")["y"][0])
        print(sqlite3.connect("x.db").execute("select length(x) from t").fetchone())
        print(psutil.Process().io_counters().write_bytes < 2**22)
    """
    expected = ["b'.abc.' 98", "4 .end", "[1 9 1] [1 9 1]", "[1 5 1] 8", f"({size},)", "True"]
    assert run(folder, code, level, limit=8 * 2**20) == expected


@pytest.mark.parametrize("seed", range(3))
def test_a_patched_file_acts_as_a_real_one(folder, seed):
    draw = random.Random(seed)
    (folder / "data").write_bytes(draw.randbytes(3 * 2**20))
    calls = "f.seek({n})", "f.write(b'{n}' * ({n} // 99))", "crc32(f.read({n}))", "f.truncate({n})", "f.seek(0, 2)"
    lines = [f"print({draw.choice(calls).format(n=draw.randrange(4 * 2**20))})" for _ in range(80)]
    last = "f.close(); print(crc32(open('data', 'rb').read()))"
    code = "\n".join(["from zlib import crc32", "f = open('data', 'r+b')", *lines, last])
    seen = run(folder, f"{code}\nassert type(f.raw).__name__ == 'PatchedFile'", "python", limit=10 * 2**20)
    assert seen == subprocess.check_output([sys.executable, "-c", code], cwd=folder, text=True).splitlines()


@pytest.mark.parametrize("level", LEVELS)
def test_a_full_scratch_is_an_error_even_if_the_program_catches_everything(folder, level):
    code = """
        import contextlib, time
        for number in range(400):
            with contextlib.suppress(BaseException):
                open(str(number), "wb").write(bytes(2**18))
                time.sleep(0.1)
    """
    done = subprocess.run(command(folder, code, level, limit=2**20), cwd=folder, capture_output=True, text=True)
    assert "wrote more than the 1.0 MiB of scratch space" in done.stderr
    assert "FLOODMARK_SCRATCH" in done.stderr
    assert not [*folder.iterdir(), *scratches()]


@pytest.mark.parametrize("level", KERNELS)
def test_a_means_that_does_nothing_is_not_trusted(folder, level):
    sabotage = (
        "from floodmark.frontends.programs.isolation import denial, namespaces\n"
        "denial.enter = lambda scratch: None\n"
        "namespaces.enter = lambda scratch, keeper: scratch\n"
    )
    words = command(folder, "open('new', 'w')", level, network="open", before=sabotage, others=["python"])
    assert subprocess.check_output(words, cwd=folder, text=True) == "python\n"
    assert not list(folder.iterdir())


def test_with_no_means_no_program_runs(folder):
    sabotage = "from floodmark.frontends.programs.isolation import entry\nentry.install = lambda scratch: None\n"
    words = command(folder, "open('new', 'w')", "python", before=sabotage)
    assert "runs none" in subprocess.run(words, cwd=folder, capture_output=True, text=True).stderr
    assert not list(folder.iterdir())


def test_the_weakest_level_refuses_what_it_cannot_redirect(folder):
    (folder / "kept").write_text("mine")
    code = f"""
        import io, multiprocessing, os, posix, subprocess
        for attempt in (
            lambda: io.FileIO("kept", "w"),
            lambda: posix.unlink("{folder}/kept"),
            lambda: os.execvp("rm", ["rm", "kept"]),
            multiprocessing.get_context("spawn").Process(target=print).start,
            lambda: os.kill({os.getpid()}, 18),  # SIGCONT
        ):
            try:
                attempt()
            except PermissionError:
                print("refused")
        print(os.system("rm kept") != 0, subprocess.run(["rm", "kept"]).returncode, *set(scratch.notes("held back")))
    """
    assert run(folder, code, "python") == [
        *["refused"] * 5,
        "True 127 The command rm kept was not run, as it cannot be isolated here.",
    ]


@pytest.mark.parametrize("level", NAMESPACES[1:])
def test_a_folder_with_a_mount_in_it_works_for_a_user(folder, level):
    """Linux refuses a user an overlay there."""
    fill(folder)
    code = """
        import os, shutil
        shutil.rmtree("d"), os.rename("a", "empty/a"), open("b.txt", "a").write("!")
        print(sorted(os.listdir()), os.listdir("empty"), open("b.txt").read()[-2:])
    """
    mounted = ["unshare", "-Urm", "sh", "-c", 'mount -t tmpfs none empty && "$@" && ls empty', "sh"]
    before = snapshot(folder)
    seen = subprocess.check_output([*mounted, *command(folder, code, level)], cwd=folder, text=True)
    assert seen.splitlines() == ["namespaces", "['b.txt', 'dangling', 'empty', 'far', 'link'] ['a'] t!"]
    assert snapshot(folder) == before
