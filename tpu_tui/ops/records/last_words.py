"""How a watch has ended, as people are told: the outcome, then its cause."""

import re

# As 0.2.0 stored them, in a journal and in an event.
_OLD = re.compile(r"(?:Stood down|Done|Stopped watching (\S+)): (?:its run has (ended(?=\.)|failed))?")
_OUTCOME = re.compile(r"(?:\S+ )?(finished|failed)\b", re.IGNORECASE)


def reworded(text: str) -> str:
    """Any other text is left as it is."""
    if not (old := _OLD.match(text)):
        return text
    name, rest = old[1], text[old.end() :]
    if old[2]:
        outcome = "finished" if old[2] == "ended" else "failed"
        return f"{name} {outcome}{rest}" if name else f"{outcome.capitalize()}{rest}"
    return f"Ended: {rest}" if text.startswith("Stood down") else text


def event_words(event: str, message: str) -> str:
    """Scripts know the end of a watch as `stood_down`, whatever became of its run."""
    if event != "stood_down":
        return event.replace("_", " ")
    return found[1].lower() if (found := _OUTCOME.match(message)) else "watch ended"
