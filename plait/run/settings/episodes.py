"""The settings of episodes with several turns."""

from dataclasses import dataclass

from plait.run.settings.declaring import Declared


@dataclass(frozen=True, kw_only=True)
class EpisodeSettings(Declared):
    """What answers the model between its turns, and the limits on an episode."""
