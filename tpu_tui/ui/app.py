"""The app: wiring only."""

import gc
import sys
from collections.abc import Callable, Sequence

from tpu_tui.ops.session import Session
from tpu_tui.ui.boundary import OrderedKeysApp
from tpu_tui.ui.main import MainScreen
from tpu_tui.ui.state.fleet import FleetState
from tpu_tui.ui.theme import theme_name, themes


class TpuApp(OrderedKeysApp):
    TITLE = "tpu-tui"
    CSS_PATH = "app.tcss"
    DEFAULT_MODE = "session-0"  # each session is a mode: a main screen and the dialogs above it
    ENABLE_COMMAND_PALETTE = False  # the action table opens our own, from the main screen only
    HORIZONTAL_BREAKPOINTS = [(0, "narrow"), (110, "broad")]  # noqa: RUF012
    VERTICAL_BREAKPOINTS = [(0, "short"), (30, "tall")]  # noqa: RUF012

    def __init__(
        self, open_session: Callable[[], Session], tpus: Sequence[str] = (), badge: str = ""
    ) -> None:
        super().__init__()
        state = FleetState(open_session, tpus)
        for theme in themes():
            self.register_theme(theme)
        self.theme = theme_name(state.session.settings.theme)
        self._styled_for = self.theme
        self.stylesheet.set_variables(self.get_css_variables())
        self.animation_level = "none"  # every frame costs bandwidth over SSH
        self._badge = badge
        self._switches = 0
        self.main = MainScreen(state, badge)
        self.add_mode(self.DEFAULT_MODE, self.get_default_screen)
        # Parsing a large listing keeps a thread busy; by default each key would wait 5 ms a turn for it.
        sys.setswitchinterval(0.0005)
        gc.set_threshold(4000)  # or each listing's short-lived objects set off a 30 ms collection

    def refresh_css(self, animate: bool = True) -> None:
        """Choosing the first theme would otherwise parse the stylesheet twice before the first frame."""
        if self.theme != self._styled_for:
            self._styled_for = self.theme
            super().refresh_css(animate)

    @property
    def preparing(self) -> bool:
        return self.main.preparing

    def get_default_screen(self) -> MainScreen:
        return self.main

    async def on_main_screen_switched(self, event: MainScreen.Switched) -> None:
        """Nothing is carried over: the old screen's dialogs, loops and connections end with it."""
        old = self.current_mode
        self._switches += 1
        self.main = MainScreen(event.state, self._badge)
        self.clear_notifications()
        self.add_mode(new := f"session-{self._switches}", self.get_default_screen)
        await self.switch_mode(new)
        self.remove_mode(old)
        if event.news:
            self.main.say(event.news)
