"""The colours of a plan, which its scene, pictures and page share."""

from ...liver.review.meshes import COLOURS
from ..supply.layers import FUNCTIONAL, NEITHER, NO_INFLOW, NO_OUTFLOW

REMOVED, CUT, TUMOUR, TRUNK = (235, 50, 50), (255, 255, 255), COLOURS["tumor"], (255, 255, 255)
LOSSES = {
    NO_INFLOW: ("stays, without inflow", (255, 160, 40)),
    NO_OUTFLOW: ("stays, without outflow", (140, 110, 255)),
    NEITHER: ("stays, without either", (70, 200, 90)),
}
"""The name and colour of each class of the remnant that is not functional."""
CLASS_COLOURS = {1: COLOURS["liver"], 2: TUMOUR, 3: REMOVED, 4: (150, 150, 150), FUNCTIONAL: COLOURS["liver"]} | {
    value: colour for value, (_, colour) in LOSSES.items()
}
"""For each value of the stored label maps."""
