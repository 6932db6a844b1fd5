"""Checks on what a plugin hands back, each saying what to fix."""

from torch import Tensor

from cwbench.api import ConceptMethod, ConceptModel, Features, Method, Readout
from cwbench.support.errors import UserError


def checked_readout(method: Method, readout: object, train: Features) -> Readout:
    if not isinstance(readout, Readout):
        raise UserError(
            f"{method.name}: fit returned a {type(readout).__name__}. Return Readout(directions)."
        )
    readout.view = readout.view or method.view
    directions = readout.directions
    if directions is None:
        if readout.oracle:
            raise UserError(f"{method.name}: an oracle's candidates must be directions.")
        return readout.eval()
    width = train.x[0].numel() if readout.view == "flat" else train.x.shape[1]
    wanted = (len(directions) if readout.oracle else len(train.concepts), width)
    if directions.shape != wanted:
        raise UserError(
            f"{method.name}: the directions have shape {tuple(directions.shape)}. "
            f"Return (k, d) = {wanted}, one row for each concept."
        )
    if not directions.isfinite().all():
        raise UserError(f"{method.name}: the directions are not all finite. Look for NaN in fit.")
    return readout.eval()


def checked_model(method: ConceptMethod, model: object) -> ConceptModel:
    if not isinstance(model, ConceptModel):
        raise UserError(
            f"{method.name} returned a {type(model).__name__}. "
            "Return ConceptModel(net, layer, readout) from both build and adapt."
        )
    return model


def checked_scores(method: ConceptMethod, scores: object, shape: tuple[int, int]) -> Tensor:
    if not isinstance(scores, Tensor) or scores.shape != shape:
        got = tuple(scores.shape) if isinstance(scores, Tensor) else type(scores).__name__
        raise UserError(f"{method.name}: the readout gave {got}. Give a tensor (n, k) = {shape}.")
    if not scores.isfinite().all():
        raise UserError(
            f"{method.name}: the scores are not all finite. Look for NaN in the readout."
        )
    return scores
