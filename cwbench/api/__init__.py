"""All that a method, a task or a metric needs to import."""

from cwbench.api.image_files import ImageFiles
from cwbench.api.images import Images, ImageTensors
from cwbench.api.task import Boxes, ClassSplit, ConceptSplit, Download, MissingData, Splits, Task
from cwbench.errors import UserError

__all__ = [
    "Boxes",
    "ClassSplit",
    "ConceptSplit",
    "Download",
    "ImageFiles",
    "ImageTensors",
    "Images",
    "MissingData",
    "Splits",
    "Task",
    "UserError",
]
