"""Where a stock job's layers are: where the plan wants them, or at the script's own split.

A checkpoint that is tied to its split is written at the script's own, so that the user's command
loads it without failslow. Every rank makes the same calls.
"""

from collections.abc import Callable

from failslow.protocol import events
from megatron_patches.adapters.megatron_lm import own_split
from megatron_patches.adapters.megatron_lm.arguments import Arguments
from megatron_patches.adapters.megatron_lm.model import Model
from megatron_patches.distributed.topology import megatron_topology
from megatron_patches.runtime.session import Session
from megatron_patches.state.keeper import Progress, Rebuild, StateKeeper


class Layers:
    def __init__(
        self,
        session: Session,
        arguments: Arguments,
        model: Model,
        keeper: StateKeeper | None,
        rebuild: Rebuild,
        restore: Callable[[Progress], None],
    ) -> None:
        self._session, self._arguments, self._model = session, arguments, model
        self._keeper, self._rebuild, self._restore = keeper, rebuild, restore
        # What the script builds when it is left alone beats what its arguments suggest.
        self._own = arguments.own_layers if arguments.layers else model.split
        self._tied = bool(own_split.ties(arguments.args))
        self._later: Progress | None = None
        self.split = model.split
        """That at which the job trains."""
        self.moving = False
        """The state of an agreed move is in memory."""

    @property
    def away(self) -> bool:
        """A save has left the model at the script's own split, where no step may be made."""
        return self._model.split != self.split

    def settle(self, step: int, progress: Callable[[], Progress]) -> None:
        """Go from the split at which the checkpoint was loaded to that of the plan."""
        arguments, loaded = self._arguments, self._model.split
        # A split that the job can no longer leave would tie all its checkpoints.
        given_up = self._tied and "repartition" in arguments.refusals
        planned = arguments.wanted_layers != arguments.own_layers and not given_up
        wanted = arguments.wanted_layers if planned else self._own
        if loaded and loaded != wanted and not arguments.args.skip_train:
            problem = self._go(wanted, step, progress)
            if problem and loaded != self._own:
                raise arguments.cannot_leave(loaded, problem)
        self._adopt(self._model.split)

    def go_to_own_split(self, step: int, progress: Callable[[], Progress]) -> None:
        """Call before a save. The state stays in memory for the way back."""
        if not self._tied or self._model.split == self._own:
            return
        if (problem := self._go(self._own, step, progress)) and self._session.channel.rank == 0:
            # A checkpoint that only failslow loads unaided is better than none.
            message = (
                f"Step {step} cannot be saved at the script's own split: {problem}. Without "
                f"failslow it loads only with --pipeline-model-parallel-layout "
                f"'{self._arguments.layout(self._model.split)}'"
            )
            self._session.notice(events.CheckpointTied(message, step=step))

    def catch_up(self, progress: Progress) -> None:
        """The loop may have skipped steps since the save, which changes only its counters."""
        self._later = progress

    def come_back(self) -> None:
        """Call outside of Megatron's loop."""
        if self.away:
            assert self._keeper
            with self._session.phase("save"):
                progress = self._keeper.rebuild(self._rebuild, self.split)
            self._restore(self._later or progress)
        self._later = None

    def begin_move(self, step: int, progress: Progress) -> None:
        assert self._keeper
        # After a save the state is in memory already, and that is its only copy at this step.
        self.moving = self.away or self._keeper.begin_move(step, progress)

    def finish_move(self) -> None:
        assert self._keeper
        self.moving = False
        self._restore(self._keeper.finish_move(self._rebuild, self.split))
        self._adopt(self._model.split)

    def _adopt(self, split: tuple[int, ...]) -> None:
        self.split = split
        if self._keeper:
            growth = 0.0
            if self._tied and split != self._own:
                topology, rank = megatron_topology(), self._session.channel.rank
                own, held = (topology.layers_by_stage(each) for each in (self._own, split))
                stage = topology.stage_of(rank)
                growth = max(1, own[stage] / max(1, held[stage]))
            self._keeper.expect_saves_at(growth)

    def _go(
        self, split: tuple[int, ...], step: int, progress: Callable[[], Progress]
    ) -> str | None:
        """Returns why the model has stayed as it was."""
        if not self._keeper:
            return self._arguments.refusals.get("handover", "it has no optimizer")
        if problem := self._keeper.hand_over(progress(), step, stays=True):
            return problem
        self._restore(self._keeper.rebuild(self._rebuild, split))
        return None
