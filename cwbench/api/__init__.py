"""All that a method, a task or a metric needs to import."""

from cwbench.api.images import Images, ImageTensors
from cwbench.api.task import Boxes, ClassSplit, ConceptSplit, Splits, Task
from cwbench.errors import UserError

__all__ = [
    "Boxes",
    "ClassSplit",
    "ConceptSplit",
    "ImageTensors",
    "Images",
    "Splits",
    "Task",
    "UserError",
]
