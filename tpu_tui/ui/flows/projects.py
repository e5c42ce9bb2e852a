"""Switching to another project, or another of gcloud's configurations."""

import re
from contextlib import suppress
from typing import NamedTuple

from tpu_tui.errors import BadInput, TpuTuiError
from tpu_tui.gcloud_config import stored_projects
from tpu_tui.ops.session import Session
from tpu_tui.settings import Settings, load_settings
from tpu_tui.ui.background import in_thread
from tpu_tui.ui.flows.action import ActionScreen
from tpu_tui.ui.screens.dialogs import Choice, Prompt, entry
from tpu_tui.ui.spans import Span

_KEPT_FLAGS = ("read_only", "zones")  # given for this whole sitting, not for one project


class _Place(NamedTuple):
    project: str  # empty for one that is to be typed
    configuration: str


async def switch_project(host: ActionScreen) -> None:
    settings = host.state.session.settings
    here = _Place(settings.project, settings.configuration)
    places = await in_thread(lambda: _places(here))
    chosen: _Place | None = here._replace(project="")
    if places:
        options = [(_spans(place, place == here), place) for place in places]
        options.append(([Span("Another project…")], here._replace(project="")))
        heading = "Switch project" if here.project else "Choose a project"
        chosen = await host.ask(Choice(heading, options, places.index(here) if here in places else 0))
    if chosen and not chosen.project:
        fields = {"Project": entry("", "its ID, such as my-lab-123456")}
        typed = await host.ask(
            Prompt(f"Open a project · configuration {here.configuration}", fields, _project_id)
        )
        chosen = here._replace(project=typed) if typed else None
    if chosen is None or chosen == here:
        return
    place, news = chosen, f"Now in {chosen.project}."
    if not here.project:
        news += f" To open it next time too: tpu-tui config set project {chosen.project}"
    await host.switch_to(lambda: _session_in(place, settings), news)


async def offer_projects(host: ActionScreen) -> None:
    """For a first run. With nothing to offer, the screen already says how to set a project."""
    if await in_thread(stored_projects):
        await switch_project(host)


def _places(here: _Place) -> list[_Place]:
    places = {here, *(_Place(project, name) for name, project in stored_projects().items())}
    with suppress(TpuTuiError):  # the one that the app opens on, which may come from our own settings
        usual = load_settings()
        places.add(_Place(usual.project, usual.configuration))
    return sorted(place for place in places if place.project)


def _spans(place: _Place, current: bool) -> list[Span]:
    about = f"configuration {place.configuration}{' · now' if current else ''}"
    return [Span(place.project), Span(about, "muted")]


def _project_id(text: str) -> str:
    if not re.fullmatch(r"[a-z0-9][a-z0-9.:-]{0,99}", project := text.strip().lower()):
        raise BadInput(f"{text.strip()!r} is not a project's ID.", "See yours with: gcloud projects list")
    return project


def _session_in(place: _Place, before: Settings) -> Session:
    flags = {key: getattr(before, key) for key in _KEPT_FLAGS if before.origins.get(key) == "flag"}
    return Session(load_settings(place.configuration, project=place.project, **flags))
