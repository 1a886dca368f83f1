"""Choose between `prepare` with channels and without."""

from ...storage.cases import Dataset
from ..hardware import Hardware
from ..prepare.kind import Prepare
from ..prepare.options import Options
from ..prepare.selection import Selection


def preparing(dataset: Dataset, options: Options, hardware: Hardware, selection: Selection) -> Prepare:
    """The steps for the cases of a data set. They have no recipe yet."""
    given = dataset.structure_values(), hardware, options.preference, None, dataset.classes, selection
    if not dataset.channels:
        return Prepare(*given)
    from .kind import Stack  # it loads all of registration

    return Stack(*given, dataset.channels, options.transform)
