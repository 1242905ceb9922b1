"""A baseline's Python that imports its libraries once, and then forks for each run.

All this happens in `sitecustomize`, before Python has opened the script. Each fork returns from
there, and Python itself runs the script in it, as after any other start. The paused Python never
returns. If it would not be safe to fork, it exits, and the baseline is started afresh each time.

It talks with `harness.scripts.warm` through the folder that `WARM` names:

    paused-PID-COUNT  a pipe, made by each of COUNT Pythons once it is ready. A line asks for a run.
    status-PID-RUN    the exit status of that Python's fork for the run with this number
    spoiled           why a fork gave up
"""

import contextlib
import gc
import json
import os
import random
import site
import sys
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NoReturn

from harness.scripts.preloading import Preloader, is_installed, set_variable
from harness.startup.imports import WARM, import_after

SPOILED = "spoiled"
_RANKS_OF_TORCHRUN = "SHARDCHECK_WARM_RANKS"  # set by torchrun's own Python, which does not pause
_NVML_CHECK = "PYTORCH_NVML_BASED_CUDA_CHECK"
_MOST_WORDS_DRAWN = 1000
# Their changes to the environment are the user's. Other libraries' are their own affair.
_SET_VARIABLES_FOR_THE_USER = ("__main__", "dotenv", "hydra")

_is_preloading = False
_begin_run: Callable[[], None] | None = None
_generators: "_Generators | None" = None
_run_number = 0


def when_the_run_begins(begin_run: Callable[[], None]) -> None:
    """Calls it now, or in each fork. This is to be called straight after torch's import."""
    global _begin_run, _generators
    if _is_preloading:
        _begin_run, _generators = begin_run, _Generators()
    else:
        begin_run()


def pause() -> None:
    """Returns only in a fork, or in torchrun's own Python."""
    script, module = _program()
    if module == "torch.distributed.run" or os.path.basename(script or "") == "torchrun":
        os.environ[_RANKS_OF_TORCHRUN] = "1"
        return
    folder = Path(os.environ.pop(WARM))
    is_a_rank = bool(os.environ.pop(_RANKS_OF_TORCHRUN, ""))
    if site.ENABLE_USER_SITE:
        site.execusercustomize()
    preloader = Preloader()
    try:
        if obstacle := _preload(preloader, script, module):
            _give_up(folder, obstacle)
    except BaseException as error:  # a real start will show it, if it is the script's
        _give_up(folder, f"an import raised {error!r}")
    _fork_on_request(folder, count=int(os.environ["LOCAL_WORLD_SIZE"]) if is_a_rank else 1)
    if _begin_run and _generators:
        _generators.draw_new_seeds()
        _begin_run()
        _generators.repeat_the_draws()
    if is_a_rank:
        import_after("torch.distributed.rendezvous", __name__, "use_keys_of_this_run")
    _give_up_on_missed_variables(preloader, folder)


def _program() -> tuple[str | None, str | None]:
    """The script or the module that Python is about to run."""
    if sys.argv[0] == "-m":
        return None, sys.orig_argv[-len(sys.argv)].removeprefix("-m")
    return os.path.join(os.getcwd(), sys.argv[0]), None


def _preload(preloader: Preloader, script: str | None, module: str | None) -> str:
    """Returns why the process must not be forked now, if it must not."""
    global _is_preloading
    from harness.ranks.descendants import running_children
    from harness.ranks.preloading import fork_is_safe, start_nvml

    start_nvml()  # first, so that its pipes are not held against an import
    modules, files = set(sys.modules), _open_files()
    _is_preloading = True
    gc.disable()
    with _as_in_the_script(script):
        preloader.preload(script, module)
    # Or each fork would go through all these objects, and so copy their pages.
    gc.freeze()
    gc.enable()
    _is_preloading = False

    for name in sys.modules.keys() - modules - {"__mp_main__"}:
        file = getattr(sys.modules[name], "__dict__", {}).get("__file__")
        if isinstance(file, str) and os.path.isabs(file) and _is_the_users(file):
            return f"a library imports {file}"
    if preloader.drew_too_early or (_generators and not _generators.count_the_draws()):
        return "an import used a random generator"
    if opened := _open_files() - files:
        return f"an import left {min(opened)} open"
    if " rw-s " in Path("/proc/self/maps").read_text():
        return "an import made shared memory"
    if running_children() or not fork_is_safe():
        return "an import started a thread, a process or CUDA"
    return ""


def _is_the_users(file: str) -> bool:
    # torch generates a module in a temporary folder.
    return not is_installed(file) and not file.endswith("_remote_module_non_scriptable.py")


@contextlib.contextmanager
def _as_in_the_script(script: str | None) -> Iterator[None]:
    """Python sets these only after `sitecustomize`, and libraries look at them."""
    main = sys.modules["__main__"]
    main.__file__ = script or "__main__.py"
    first = os.path.dirname(os.path.realpath(script)) if script else os.getcwd()
    adds_the_folder = not getattr(sys.flags, "safe_path", False)
    if adds_the_folder:
        sys.path.insert(0, first)
    # With this, `torch.cuda.is_available()` leaves the driver alone, so forks can still use it.
    nvml_check = os.environ.get(_NVML_CHECK)
    os.environ[_NVML_CHECK] = "1"
    yield
    set_variable(_NVML_CHECK, nvml_check)
    if adds_the_folder:
        sys.path.remove(first)
    del main.__file__


def _open_files() -> set[str]:
    """Forks would share each one's position. Devices, such as /dev/urandom, have none."""
    names = set()
    for descriptor in os.listdir("/proc/self/fd"):
        with contextlib.suppress(OSError):  # the one that lists them
            names.add(os.readlink(f"/proc/self/fd/{descriptor}"))
    return {name for name in names if not name.startswith("/dev/")}


class _Generators:
    """Lets a fork's random generators come out as those of a real start.

    There, a baseline gets the command's states straight after torch's import, and later imports may
    draw from them. A fork gets them after all its imports, so it must repeat those draws. It can
    for a fixed number of draws from Python's generator, as `rich` makes under Lightning.
    """

    def __init__(self) -> None:
        self._python = random.getstate()
        self._others = self._states_of_the_others()
        self._words = 0  # of 32 bits, that imports have drawn
        self._depends_on_the_state = False
        # `randint`, `choice` and `shuffle` call this, which draws until it has a number that fits.
        self._shared: Any = vars(random)["_inst"]
        self._randbelow = self._shared._randbelow
        self._shared._randbelow = self._note_randbelow

    def _note_randbelow(self, limit: int) -> int:
        self._depends_on_the_state = True
        return self._randbelow(limit)

    @staticmethod
    def _states_of_the_others() -> object:
        import numpy.random
        import torch

        _, keys, *position = numpy.random.get_state()
        return list(keys), position, torch.get_rng_state().tolist()

    def count_the_draws(self) -> bool:
        """After the imports. Returns whether they can be repeated."""
        del self._shared._randbelow
        if self._depends_on_the_state or self._states_of_the_others() != self._others:
            return False
        copy, state = random.Random(), random.getstate()
        copy.setstate(self._python)
        while copy.getstate() != state and self._words < _MOST_WORDS_DRAWN:
            copy.getrandbits(32)
            self._words += 1
        return copy.getstate() == state

    def draw_new_seeds(self) -> None:
        """As each real start does. Python's generator and the emulated GPUs' do so at any fork."""
        import numpy.random
        import torch

        numpy.random.seed()
        torch.default_generator.seed()

    def repeat_the_draws(self) -> None:
        for _ in range(self._words):
            random.getrandbits(32)


def _fork_on_request(folder: Path, count: int) -> None:
    global _run_number
    sys.stdout.flush()
    sys.stderr.flush()
    # The pipe gets its name only once it is open, since what is written before that is lost.
    partial, id = folder / f"partial-{os.getpid()}", os.getpid()
    os.mkfifo(partial, 0o600)
    with open(os.open(partial, os.O_RDWR)) as requests:
        partial.rename(folder / f"paused-{id}-{count}")
        while True:
            variables, arguments = json.loads(requests.readline())
            _run_number += 1
            fork = os.fork()
            if fork == 0:
                os.environ.update(variables)
                if arguments is not None:
                    sys.orig_argv[len(sys.orig_argv) - len(sys.argv) + 1 :] = arguments
                    sys.argv[1:] = arguments
                return
            status = os.waitstatus_to_exitcode(os.waitpid(fork, 0)[1])
            partial.write_text(str(status if status >= 0 else 128 - status))
            partial.rename(folder / f"status-{id}-{_run_number}")


def use_keys_of_this_run(rendezvous: Any) -> None:
    """torchrun's store outlives a run, and still holds the addresses of that run's ranks."""
    from torch.distributed import PrefixStore

    create = rendezvous._create_c10d_store

    def create_with_a_prefix(*args: Any, **kwargs: Any) -> Any:
        return PrefixStore(f"run-{_run_number}", create(*args, **kwargs))

    rendezvous._create_c10d_store = create_with_a_prefix


def _give_up_on_missed_variables(preloader: Preloader, folder: Path) -> None:
    """`os.environ` calls `os.putenv` and `os.unsetenv` for each change."""
    putenv, unsetenv = os.putenv, os.unsetenv

    def check(name: str, value: str | None) -> None:
        is_a_change = value != os.environ.get(name)
        if is_a_change and preloader.has_missed(name, value) and _the_user_sets_it():
            _give_up(folder, f"it sets {name}, which a library had read too early")

    def check_and_set(name: Any, value: Any) -> None:
        check(os.fsdecode(name), os.fsdecode(value))
        putenv(name, value)

    def check_and_unset(name: Any) -> None:
        check(os.fsdecode(name), None)
        unsetenv(name)

    os.putenv, os.unsetenv = check_and_set, check_and_unset


def _the_user_sets_it() -> bool:
    for frame, _ in traceback.walk_stack(sys._getframe()):
        module = frame.f_globals.get("__name__", "")
        package = module.partition(".")[0]
        if module != __name__ and package not in sys.stdlib_module_names:
            is_a_library = is_installed(frame.f_code.co_filename)
            return package in _SET_VARIABLES_FOR_THE_USER or not is_a_library
    return True


def _give_up(folder: Path, reason: str) -> NoReturn:
    (folder / SPOILED).write_text(reason)
    os._exit(1)
