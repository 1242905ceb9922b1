"""A command sees its own writes, as it would without the sandbox, and the real files stay."""

import os
import random
import shlex
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from harness import startup
from harness.sandbox.control import OUTSIDE, Sandbox, discard, python_calling
from harness.sandbox.libraries import UNTRACED

PYTHON = shlex.quote(sys.executable)


def state_of(folder):
    found = {}
    for path in sorted(folder.rglob("*")):
        status = path.lstat()
        content = os.readlink(path) if path.is_symlink() else path.is_file() and path.read_bytes()
        found[str(path.relative_to(folder))] = content, status.st_mode, status.st_mtime_ns
    return found


@pytest.fixture
def files(tmp_path, monkeypatch):
    folder = tmp_path / "files"
    (folder / "out/step-1/shards").mkdir(parents=True)
    for name in ("notes", "out/log", "out/step-1/meta", "out/step-1/shards/0"):
        (folder / name).write_text(f"real {name}\n")
    (folder / "out/latest").symlink_to("step-1")
    os.link(folder / "notes", folder / "twin")
    monkeypatch.chdir(folder)
    monkeypatch.setenv("PWD", str(folder))
    before = state_of(folder)
    yield folder
    assert state_of(folder) == before


@pytest.fixture
def start(tmp_path, files):
    started = []

    def start(line, **variables):
        home = tmp_path / f"home-{len(started)}"
        home.mkdir()
        variables = os.environ | {"PYTHONPATH": startup.python_path(), **variables}
        with open(home / "output", "wb") as output:
            started.append(Sandbox(line, home / "sandbox", home, variables, output))
        return started[-1]

    yield start
    for sandbox in started:
        sandbox.end()
        discard(sandbox.folder)


def output_of(sandbox):
    sandbox.process.wait(120)
    return (sandbox.folder.parent / "output").read_text()


def wait_for(sandbox, text):
    deadline = time.monotonic() + 60
    while text not in (sandbox.folder.parent / "output").read_text():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def assert_as_without(start, files, line):
    """The same line really runs on a copy, and both then show all that they see."""
    line = f"exec 2>&1; ( {line} ); find . -printf '%p %y %l\\n' | sort; grep -r . . | sort"
    copy = shutil.copytree(files, files.with_name("copy"), symlinks=True)
    really = subprocess.run(line, shell=True, cwd=copy, capture_output=True, text=True, timeout=120)
    shutil.rmtree(copy)
    assert output_of(start(line)) == really.stdout.replace(str(copy), str(files)), line


@pytest.mark.parametrize(
    "line",
    [
        "echo more >> out/log; echo new > out/step-1/meta; truncate -s 2 out/latest/shards/0",
        "rm -rf out; mkdir -p out/step-1; echo again > out/step-1/meta",
        "mv out/step-1 out/old && mkdir out/step-1 && rm -r out/old && ls out/latest/",
        "cp -a out out2 && cd out && chmod 600 log && touch -d 2001-01-01 log && stat -c %a,%Y log",
        "mkdir -p run/today && cd run/today && /bin/pwd && echo x > ../../out/x && ls ../../out",
        "ln out/log hard && echo through >> hard; ln -sf ../notes out/latest && cat out/latest",
        "printf '#!/bin/sh\\necho ran\\n' > run.sh && chmod +x run.sh && ./run.sh",
        "sed -i s/real/edited/ out/log; tar cf t.tar out && rm -r out && tar xf t.tar && rm t.tar",
        "rmdir out; mkdir out; mv notes out/step-1/shards/0/x; cat none; echo > out; rm out",
        "exec 3< out/log; echo x >> /proc/self/fd/3; echo y >> /proc/self/cwd/out/log",
        "mkfifo pipe; echo sent > pipe & cat pipe; rm pipe",
        "ln -sfn $PWD/out/step-1 last; ln -sfn $PWD/out last; ln -sfn step-2 out/latest; ls last/",
        "printf '#!/bin/sh -e\\ncd ${0%/*}/..; echo $0 $@; ls' > out/r; chmod +x out/r; out/r a",
        "cp /bin/echo out/say; printf '#!out/say one two' > r; chmod +x r; ./r three",
    ],
)
def test_shell_commands(start, files, line):
    assert_as_without(start, files, line)


@pytest.mark.parametrize("seed", range(8))
def test_any_sequence_of_changes(start, files, seed):
    draw = random.Random(seed)
    paths = [
        "out",
        "out/log",
        "out/step-1",
        "out/step-1/shards",
        "out/latest/meta",
        "a",
        "a/b",
        "c",
    ]
    forms = [
        "mkdir -p {}", "rm -rf {}", "rmdir {}", "mv -T {} {}", "cp -aT {} {}", "ls {}",
        "echo one > {}", "echo two >> {}", "ln -sT {} {}", "mv -T {} {}",
    ]  # fmt: skip
    steps = (draw.choice(forms).format(*draw.sample(paths, 2)) for _ in range(40))
    assert_as_without(start, files, "; ".join(f"({step}) 2>/dev/null; echo $?" for step in steps))


def test_tools_that_walk_a_deep_tree(start, tmp_path):
    for name in "abc":
        (deepest := tmp_path / name / "1/2/3/4/5/6/7/8/9").mkdir(parents=True)
        for folder in (deepest, *deepest.parents[:8]):
            (folder / "file").touch()
    line = f"cd {tmp_path}; chmod -R go-r a; rm -rf b; find c -delete; ls -d a b c 2>/dev/null"
    assert output_of(start(line)) == "a\n"
    assert len(list(tmp_path.glob("[abc]/**/file"))) == 27


def test_the_newest_folder_is_the_one_that_last_got_a_file(start, tmp_path):
    for age, name in enumerate(["new", "old", "older"]):
        (folder := tmp_path / "runs" / name).mkdir(parents=True)
        (folder / "log").touch()
        os.utime(folder, (0, 1000 - age))
    line = f"cd {tmp_path}/runs; echo >> old/log; ls old; rm older/log; ls -t"
    assert output_of(start(line)).split() == ["log", "older", "new", "old"]


def test_python_and_the_writers_in_cpp_and_rust(start, files):
    code = """if True:
        import multiprocessing, os, shutil, sqlite3, tempfile
        import numpy, safetensors.torch, torch
        torch.save(torch.ones(2), "out/step-1/meta")
        safetensors.torch.save_file({"w": torch.ones(3)}, "out/log")
        numpy.memmap("out/step-1/shards/0", mode="r+")[:4] = 65
        print(torch.load("out/latest/meta"), safetensors.torch.load_file("out/log"))
        print(open("out/step-1/shards/0").read())
        os.replace("out", "old"); shutil.rmtree("old")
        sqlite3.connect("db").execute("create table t (a)").connection.close(); os.remove("db")
        # Workers hand over their batches through shared memory and a socket in a new folder.
        print(list(torch.utils.data.DataLoader(range(4), 2, num_workers=1)))
    """
    assert_as_without(start, files, f"{PYTHON} -c {shlex.quote(code)}")


def test_shared_memory_is_private_too(start, tmp_path):
    real = Path("/dev/shm") / f"test-{os.getpid()}-{tmp_path.name}"
    real.write_text("real\n")
    try:
        sandbox = start(
            f"echo more >> {real}; echo new > {real}.new; cat {real}; stat -fc %T {real}"
        )
        assert output_of(sandbox) == "real\nmore\ntmpfs\n"
        assert (real.read_text(), os.path.exists(f"{real}.new")) == ("real\n", False)
        location = sandbox.written[str(real)]
        discard(sandbox.folder)
        assert not Path(location).parents[1].exists()
    finally:
        real.unlink()


def test_caches_grow_and_the_rest_of_their_folder_does_not(start, tmp_path):
    line = "cd $XDG_CACHE_HOME; for d in huggingface/hub mine; do mkdir -p $d; echo > $d/f; done"
    (tmp_path / "c").mkdir()
    output_of(start(line, XDG_CACHE_HOME=str(tmp_path / "c"), HF_HOME=""))
    assert (tmp_path / "c/huggingface/hub/f").exists()
    assert not (tmp_path / "c/mine").exists()


def test_what_a_cache_held_is_not_changed(start, tmp_path):
    (repository := tmp_path / "models--org--name").mkdir()
    for name in ("blob", "other", "third"):
        (repository / name).write_text("real\n")
    (repository / "weights").symlink_to("blob")
    before = state_of(repository)
    line = f"cd {repository}; echo tuned > weights; rm other; echo new > part; ls; mv part added"
    line += "; echo b > part; mv part third; mkdir d; echo c > d/f; mv d e; cat blob third; ls"
    assert output_of(start(line)).split() == [
        "blob", "part", "third", "weights", "tuned", "b",
        "added", "blob", "e", "third", "weights",
    ]  # fmt: skip
    after = state_of(repository)
    assert after.keys() - before.keys() == {"added", "e", "e/f"}
    assert after.items() >= before.items()


def test_a_cache_adds_no_folder_around_it(start):
    assert output_of(start("HF_HOME=runs/hf mkdir -p runs/hf/hub runs/mine")) == ""


def test_a_cache_variable_that_names_a_folder_of_other_things_shares_nothing(start, files):
    assert output_of(start("TRITON_CACHE_DIR=out HF_HUB_CACHE=. rm -r out; ls")) == "notes\ntwin\n"


def test_a_library_that_the_command_installs_is_imported(start, tmp_path):
    (library := tmp_path / "site-packages" / "lib").mkdir(parents=True)
    line = f"echo 'print(7)' > {library}/added.py; {PYTHON} -c 'import added'"
    assert output_of(start(line, PYTHONPATH=f"{startup.FOLDER}:{library}")) == "7\n"
    code = f"open('{library}/added.py', 'w').write('print(8)'); import added"
    line = f"{PYTHON} -c {shlex.quote(code)}"
    assert output_of(start(line, PYTHONPATH=f"{startup.FOLDER}:{library}")) == "8\n"
    assert not (library / "added.py").exists()


@pytest.mark.parametrize("flag", ["O_WRONLY", "O_RDWR", "O_TRUNC", "O_CREAT"])
def test_the_way_past_the_tracer_is_only_for_reading(start, files, flag):
    path = files / ("new" if flag == "O_CREAT" else "notes")
    code = f"import os; file = os.open('{path}', os.{flag}, dir_fd={UNTRACED})"
    code += "; print(os.readlink(f'/proc/self/fd/{file}'))"
    sandbox = start(f"{PYTHON} -c {shlex.quote(code)}")
    assert output_of(sandbox) == f"{sandbox.written[str(path)]}\n"


def test_a_library_that_the_command_removes_is_gone(start, tmp_path):
    (library := tmp_path / "site-packages" / "lib").mkdir(parents=True)
    (file := library / "old.py").touch()
    exists = f"print(os.path.exists('{file}'))"
    code = f"import os; {exists}; os.remove('{file}'); {exists}"
    assert output_of(start(f"{PYTHON} -c {shlex.quote(code)}")) == "True\nFalse\n"
    assert file.exists()


def test_what_was_written_is_kept_on_request(start, tmp_path):
    sandbox = start(f"echo a >> notes; mv out/log out/renamed; rm twin; echo b > {tmp_path}/far")
    output_of(sandbox)
    sandbox.keep(tmp_path / "kept")
    kept = {name: content for name, (content, *_) in state_of(tmp_path / "kept").items() if content}
    far = f"{OUTSIDE}{tmp_path}/far"
    assert kept == {"notes": b"real notes\na\n", "out/renamed": b"real out/log\n", far: b"b\n"}


def test_the_command_dies_with_its_tracer(start):
    sandbox = start("rm -r out; echo ready; sleep 1; while true; do rm -f notes; done")
    wait_for(sandbox, "ready")
    command = psutil.Process(sandbox.process.pid).children(recursive=True)
    sandbox.process.send_signal(signal.SIGKILL)
    deadline = time.monotonic() + 30
    while any(p.is_running() and p.status() != psutil.STATUS_ZOMBIE for p in command):
        assert time.monotonic() < deadline
        time.sleep(0.02)


def test_a_program_that_hands_its_work_to_a_daemon_is_stopped(start, tmp_path):
    (tmp_path / "sbatch").write_text("#!/bin/sh\necho submitted\n")
    (tmp_path / "sbatch").chmod(0o755)
    sandbox = start(f"{tmp_path}/sbatch job.sh")
    assert output_of(sandbox) == ""
    assert f"about to run {tmp_path}/sbatch" in sandbox.refusal


def test_a_python_that_a_daemon_starts_joins_and_ends_with_the_run(start):
    """As `srun`'s tasks do, which get the variables and are no descendants."""
    sandbox = start("echo first > notes; echo ready; sleep 600")
    wait_for(sandbox, "ready")
    variables = {"PYTHONPATH": startup.FOLDER, "SHARDCHECK_SANDBOX": str(sandbox.folder)}
    code = "import os, time; print(open('notes').read(), flush=True); os.remove('twin')"
    code += "; time.sleep(600)"
    with subprocess.Popen(
        [sys.executable, "-c", code], env=variables, stdout=subprocess.PIPE
    ) as task:
        try:
            assert task.stdout.readline() == b"first\n"
            sandbox.end()
            assert task.wait(30) == -signal.SIGKILL
        finally:
            task.kill()
    late = subprocess.run(
        [sys.executable, "-c", code], env=variables, capture_output=True, timeout=90
    )
    assert (late.returncode, late.stdout) == (125, b"")


def test_a_task_of_srun_joins_before_it_starts(start, tmp_path):
    """`env` stands in for `srun`: it too takes options, and then a program."""
    sandbox = start("echo first > notes; echo ready; sleep 600")
    wait_for(sandbox, "ready")
    srun = python_calling("harness.sandbox.control", "run_srun()")
    words = [*srun, shutil.which("env"), "-u", "UNUSED", "sh", "-c", "cat notes; rm twin"]
    variables = os.environ | {"SHARDCHECK_SANDBOX": str(sandbox.folder)}
    assert (
        subprocess.run(words, env=variables, capture_output=True, timeout=90).stdout == b"first\n"
    )


def test_a_rewind_undoes_the_writes_and_ends_the_processes_since_the_mark(start, tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    show = "cat notes early/file; ls . out"
    change = f"echo b >> notes; rm -r early; mv out new; echo > /dev/shm/{tmp_path.name}"
    sandbox = start(
        f"mkdir early; echo a > early/file; exec 3<> {pipe}; {show}; echo ready; read _ <&3; "
        f"{change}; sh -c 'echo changed; exec sleep 600' & wait; read _ <&3; "
        f"{show}; test -e /dev/shm/{tmp_path.name} && echo left"
    )
    wait_for(sandbox, "ready")
    sandbox.mark()
    pipe.write_text("\n")
    wait_for(sandbox, "changed")
    sandbox.rewind()
    pipe.write_text("\n")
    at_the_mark, _, after_the_rewind = output_of(sandbox).partition("ready\nchanged\n")
    assert after_the_rewind == at_the_mark
    assert at_the_mark.startswith("real notes\na\n")


def test_a_dry_run_notes_programs_and_runs_none(start):
    sandbox = start(
        "echo ready; until [ -e $SHARDCHECK_SANDBOX/dry-run ]; do :; done; "
        "/bin/false && sh -c 'ls -l'; echo end"
    )
    wait_for(sandbox, "ready")
    sandbox.begin_dry_run()
    assert output_of(sandbox) == "ready\nend\n"
    assert [words for _, *words in sandbox.programs_not_run] == [["/bin/false"], ["ls", "-l"]]
