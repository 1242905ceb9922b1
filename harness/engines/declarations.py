"""What can be asked of an engine. The matrix and the ledger need nothing else of it."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from harness.case import Case, Options, OptionValue, UsageError, require_known, spell
from harness.engines.recipe import CheckpointOffer
from harness.engines.rules import Rule
from harness.workload.traits import ModelTraits

# For `bugs`: no model is known, and sizes that follow from it decide no bug.
ANY_SIZE = 10**9


class Declarations:
    name: ClassVar[str]
    library: ClassVar[str] = "torch"  # the package that must be installed
    install_command: ClassVar[str] = "pip install torch"
    preload: ClassVar[tuple[str, ...]] = ()  # slow imports, done once for all ranks
    # Names of other libraries that it cannot be imported without, each with the file that uses it.
    used_on_import: ClassVar[Mapping[str, str]] = {}
    # The engine's options and their values, the default first.
    axes: ClassVar[Mapping[str, tuple[OptionValue, ...]]] = {}
    # Further values of its axes, which a user can ask for and the arrays leave out.
    beyond_the_arrays: ClassVar[Mapping[str, tuple[OptionValue, ...]]] = {}
    # The axes that pick a ZeRO stage or a sharding mode. The matrix covers each mode apart.
    mode_axes: ClassVar[tuple[str, ...]] = ()
    # The axes that say how a training loop is written, which no config tells.
    loop_axes: ClassVar[tuple[str, ...]] = ()
    # The axes whose values the matrix tries one at a time, and keeps out of its arrays.
    tried_singly: ClassVar[tuple[str, ...]] = ()
    # What it refuses by design, going by `facts`. A bug is no refusal.
    rules: ClassVar[Sequence[Rule]] = ()
    # Options that change what is sharded, within a mode. Each set gets a mode's smoke cases.
    smoke_variants: ClassVar[tuple[Options, ...]] = ()
    # Cases of known bugs, past or present, that the full tier holds whatever its arrays cover.
    pinned: ClassVar[tuple[Case, ...]] = ()
    # Few engines can recompute reentrantly where a parameter is not used exactly once a pass.
    # True leaves such cases to the rules.
    tries_any_reentrance: ClassVar[bool] = False
    # The values of a case's `init` and `compile` that its driver carries out, beside the default.
    inits: ClassVar[tuple[str, ...]] = ()
    compiles: ClassVar[tuple[str, ...]] = ()
    takes_dropout: ClassVar[bool] = False

    @classmethod
    def choices(cls) -> dict[str, tuple[OptionValue, ...]]:
        return {n: (*values, *cls.beyond_the_arrays.get(n, ())) for n, values in cls.axes.items()}

    @classmethod
    def options_of(cls, case: Case) -> Options:
        defaults = cls._defaults(case.unmended)
        if case.engine_config:
            return {**defaults, **case.engine_config.options, **case.options}
        return {**defaults, **case.options}

    @classmethod
    @functools.cache
    def _defaults(cls, unmended: bool) -> Options:
        mends = [name for name in cls.axes if name.startswith("mend_")] if unmended else []
        return {name: values[0] for name, values in cls.axes.items()} | dict.fromkeys(mends, False)

    @classmethod
    def read_config(
        cls, path: str, flags: Mapping[str, Any], options: Options, elements: int
    ) -> dict[str, Any]:
        """The settings of a case, from the user's config file, other settings and options.

        `elements` is the size of the model. Raises `UsageError` where they contradict each other.
        """
        name = getattr(cls, "name", cls.__name__)
        raise UsageError(f"{name} has no config file; give its options with --set")

    @classmethod
    def read_config_for_bugs(
        cls, path: str, flags: Mapping[str, Any], options: Options
    ) -> dict[str, Any]:
        """As `read_config`, where nothing is to be run. It may omit what the file leaves open."""
        return cls.read_config(path, flags, options, ANY_SIZE)

    @classmethod
    def options_from(cls, typed: Options) -> Options:
        """As a user has typed them."""
        chosen = {}
        for name, value in typed.items():
            require_known(f"{getattr(cls, 'name', cls.__name__)} option", name, cls.axes)
            values = {spell(valid).lower(): valid for valid in cls.choices()[name]}
            require_known(f"value of {name}", spell(value).lower(), values)
            chosen[name] = values[spell(value).lower()]
        return chosen

    @classmethod
    def facts(cls, case: Case, traits: ModelTraits) -> dict[str, Any]:
        """What a rule can ask about. An engine adds those that take arithmetic."""
        return {
            **vars(traits),
            **cls.options_of(case),
            **vars(case),
            "clip": case.clip is not None,
            "resume_world_size": case.resume_world_size is not None,
            "accumulates": case.accumulate > 1,
            "varies": traits.varies,
            "recomputes_reentrantly": case.recompute and traits.reentrant,
        }

    @classmethod
    def refusal(cls, case: Case, traits: ModelTraits) -> str | None:
        """The reason of the first rule that refuses the case."""
        facts, defaults = cls.facts(case, traits), cls._defaults(False)
        # Not a config file's, which may hold what the library ignores.
        moved = {None, *(n for n, value in case.options.items() if value != defaults.get(n))}
        return next((r.reason for r in cls.rules if r.option in moved and r.refuses(facts)), None)

    @classmethod
    def help(cls, case: Case, traits: ModelTraits) -> Sequence[str]:
        """What the driver does for the engine in this case, and a user would have to find out.

        An `unmended` case gets none but what it asks for with an option named `mend_...`.
        """
        return ()

    @classmethod
    def fitted(cls, case: Case, traits: ModelTraits) -> Case:
        """For `--mend`: the options left open, set to what the model cannot run without."""
        return case

    @classmethod
    def libraries(cls, case: Case) -> tuple[str, ...]:
        """The packages that this case needs, for an engine whose options bring in others."""
        return (cls.library,)

    @classmethod
    def preload_for(cls, case: Case) -> tuple[str, ...]:
        return cls.preload

    @classmethod
    def pool_for(cls, case: Case) -> str:
        """Cases share warm ranks only within one pool."""
        return case.engine

    @classmethod
    def keeps_masters(cls, case: Case) -> bool:
        """False if the optimizer steps the working weights, which need a larger rate and eps."""
        return bool(cls.options_of(case).get("master_weights", True))

    @classmethod
    def zero_stage(cls, case: Case) -> int:
        """For the memory estimate. 1 shards the optimizer, 2 also gradients, 3 also weights."""
        return int(cls.options_of(case).get("stage", 0))

    @classmethod
    def needs_gpu(cls, case: Case) -> bool:
        """True where the library refuses a CPU, and has no stand-ins. Emulated GPUs will do."""
        return False

    @classmethod
    def has_checkpoints(cls) -> bool:
        return True

    @classmethod
    def checkpoint_offer(cls, case: Case, traits: ModelTraits) -> CheckpointOffer:
        return CheckpointOffer()


def refusal_of(engine: type[Declarations], case: Case, traits: ModelTraits) -> str | None:
    """Why the case cannot run, whether because of the model or of the engine."""
    if case.check == "checkpoint" and not engine.has_checkpoints():
        return "its class does not define both `save` and `load`"
    if case.init not in ("plain", *engine.inits):
        return f"it has no --init {case.init}"
    if case.compile not in ("off", *engine.compiles):
        return f"it has no --compile {case.compile}"
    if case.dropout and not engine.takes_dropout:
        return "it cannot be judged with dropout on"
    if case.recompute and not traits.can_recompute:
        return "the model's builder takes no `checkpoint` argument, or fails with it"
    if case.recompute and traits.reentrant and (traits.unused or traits.reused):
        if traits.recomputing_shows:
            return "the DDP baseline cannot recompute this model reentrantly"
        if not engine.tries_any_reentrance:
            return "it recomputes reentrantly only where every parameter is used exactly once"
    reason = engine.refusal(case, traits)
    return _route_refusal(engine, case, traits) if case.has_route and not reason else reason


def _route_refusal(engine: type[Declarations], case: Case, traits: ModelTraits) -> str | None:
    offer = engine.checkpoint_offer(case, traits)
    forms = ("own", *offer.forms)
    if case.checkpoint_form not in forms:
        return f"its checkpoint forms for this case are: {', '.join(forms)}"
    if case.resume == "after_skip" and not offer.after_skip:
        return "it skips no step in this precision"
    if case.resume == "torch" and not offer.from_torch:
        return "it does not load plain torch's optimizer state"
    if case.resume == "weights" and not offer.weights_alone:
        return "it has no way of its own to load the weights alone"
    if case.resume_world_size and not offer.other_world_size:
        return "it does not load into another world size"
    transferred = case.transferred
    return None if transferred is None else engine.refusal(transferred, traits)
