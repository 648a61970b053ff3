"""The kinds of stage that templates distinguish."""

from enum import Enum, auto


class StageKind(Enum):
    MAP = auto()
    """Each element is computed independently, with any loops in it run serially."""
    ROWS = auto()
    """A reduction whose terms are contiguous in memory."""
    COLUMNS = auto()
    """A reduction whose results correspond to contiguous elements in memory."""
    CONTRACTION = auto()
    SCAN = auto()
    SCATTER = auto()
    SCHEDULED = auto()
    """The stage has a user's schedule."""
    PATTERN = auto()
    """The last stage of a multi-stage pattern. Only kernel fusion assigns this kind."""
