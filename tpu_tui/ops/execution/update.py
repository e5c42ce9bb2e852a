"""The step that edits a TPU, and then sees to it that a recreate keeps the edit."""

from contextlib import suppress
from typing import NoReturn

from tpu_tui.cloud.changes import Editable
from tpu_tui.cloud.shapes import Reading
from tpu_tui.errors import CloudError, Failure, Gone, Refused, TpuTuiError
from tpu_tui.model import is_request
from tpu_tui.ops.execution.work import Work
from tpu_tui.ops.records.plan import Update, require_same
from tpu_tui.ops.records.saved_specs import asked_specs, capture

_MOST_FRUITLESS = 3  # changes that Google calls done, and that change nothing


def update(work: Work, step: Update) -> None:
    _Updating(work, step).run()
    _keep(work, step)


class _Updating:
    """Each turn reads what is left of the edit and sends only that, so a repeat is harmless."""

    def __init__(self, work: Work, step: Update) -> None:
        self._work, self._step, self._target = work, step, step.target
        self._before: list[Editable] | None = None  # what the last change was sent against
        self._fruitless = 0

    def run(self) -> None:
        for _ in self._work.polls(f"{self._target.ref.name} to be updated"):
            try:
                if self._turn():
                    return
            except CloudError as error:
                if error.kind is not Failure.NOT_FOUND or not self._has_gone():
                    self._work.back_off(error)

    def _turn(self) -> bool:
        """Whether the edit is made."""
        work, target = self._work, self._target
        done = self._follow_up()

        def expected(found: Reading | None) -> bool:
            now = self._editable(found)
            return now is not None and not (done and now == self._before)

        found = work.confirm(target.kind, target.ref, expected)
        now = self._editable(found)
        if now is not None and not self._step.edit.left_for(now).parts:
            return True
        if found is None or now is None or found.tpu.dead:
            if done:  # a preemption just afterwards must not lose it
                return True
            self._refuse(found)
        self._fruitless += done and now == self._before
        if self._fruitless >= _MOST_FRUITLESS:
            message = f"Google accepted the update of {target.ref.name}, but does not show it."
            raise TpuTuiError(message, f"Look at it with: tpu-tui describe {target.ref}")
        self._before = now
        change = self._step.change_for(self._step.edit.left_for(now))
        work.record(operation=work.send(change, self._step.protected, operation=None))
        return False

    def _follow_up(self) -> bool:
        """Whether Google says that the last change has been made."""
        if not (operation := self._work.facts.get("operation")):
            return False

        def shown(found: Reading | None) -> bool:
            now = self._editable(found)
            return now is None or not self._step.edit.left_for(now).parts

        ended = self._work.wait_for(operation, self._step.change, shown)
        self._work.record(operation=None)
        if ended.error:
            raise ended.error
        return ended.done

    def _editable(self, found: Reading | None) -> list[Editable] | None:
        if found is None or not self._target.is_shown_by(found):
            return None
        return self._work.session.source(self._target.kind).editable(found)

    def _has_gone(self) -> bool:
        """What is not found can also be a disk."""
        return not self._target.is_shown_by(self._work.read(self._target.kind, self._target.ref))

    def _refuse(self, found: Reading | None) -> NoReturn:
        if found is None:
            raise Gone(self._target.ref)
        require_same(self._target, found)
        raise Refused(f"{self._target.ref} is {found.tpu.state} now.", "Update it once it is back.")


def _keep(work: Work, step: Update) -> None:
    """A request does not change with its nodes, and they can vanish before anyone looks at them again."""
    spec, saved = step.spec, work.session.saved
    if is_request(spec.kind):  # or what was removed would pass for something that the API hides
        asked_specs(work.settings).save(spec, step.owner_id)
    saved.save(spec, step.owner_id)
    with suppress(CloudError):  # a fresh one also has whatever others have changed since the plan
        source = work.session.source(spec.kind)
        owner = source.read(spec.kind, spec.ref)
        if owner is None or owner.tpu.id != step.owner_id or owner.tpu.hopeless:
            return
        nodes = source.members(owner)
        fresh = capture(source, owner, nodes, sure=True)
        has_edit = not step.edit.left_for([each for node in nodes for each in source.editable(node)]).parts
        if has_edit and fresh.unsupported == spec.unsupported:
            saved.save(fresh, step.owner_id)
