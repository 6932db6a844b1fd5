"""Whether a site and a method suit an experiment. Both are checked before any training."""

import copy

from cwbench.api import ConceptMethod, IntrinsicMethod, Splits
from cwbench.backbones import Backbone
from cwbench.runner.contract import checked_model
from cwbench.runner.experiment import Experiment
from cwbench.support.errors import UserError


def default_site(backbone: Backbone, splits: Splits) -> str | None:
    """The site where neither the user nor the task names one. None: the last numbered site."""
    return None


def check_site(experiment: Experiment) -> None:
    cut, layout = experiment.networks.cut, experiment.training.layout
    channels, _ = layout.at(cut.backbone_halves[1], cut.layer)
    if len(layout.concepts) > channels:
        raise UserError(
            f"There are more concepts ({len(layout.concepts)}) than {cut.layer} has channels "
            f"({channels}). Choose fewer, or a wider layer."
        )


def check_method(method: ConceptMethod, experiment: Experiment) -> None:
    training, cut = experiment.training, experiment.networks.cut
    if "classes" in method.requires and training.rows.concept_classes is None:
        raise UserError(f"{method.name} needs concept examples that have classes.")
    if "pairs" in method.requires:
        raise UserError(f"{method.name} needs pairs of images, which only --task planted has.")
    if isinstance(method, IntrinsicMethod):
        try:
            model = method.build(copy.deepcopy(cut.backbone_halves[1]), cut.layer, training.layout)
        except ValueError as error:
            raise UserError(f"{method.name} cannot go at this layer: {error}") from error
        except Exception:
            return  # A bug in one plugin is reported when its turn comes, and stops no other.
        checked_model(method, model)
