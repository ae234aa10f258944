"""Every kind of result that can be saved. A file can choose nothing but a line of this table."""

from collections.abc import Callable
from typing import Any, NamedTuple

from fastreg.models.generalised import GeneralisedFit
from fastreg.models.linear import LinearFit
from fastreg.models.many import GroupedFit, RollingFit
from fastreg.models.moments import Moments
from fastreg.models.penalised import PenalisedFit, PenalisedPath
from fastreg.models.responses import MultiResponseFit
from fastreg.models.saving import inferential, many, moments, penalised, responses, subsets, trees
from fastreg.models.saving.records import Field, Json
from fastreg.models.selection import Subsets
from fastreg.models.trees import ModelTreeClassifier, ModelTreeFit, TreeFit


class Kind(NamedTuple):
    result_type: type
    write: Callable[[Any], Json]
    read: Callable[[Field], Any]


KINDS = {
    "linear": Kind(LinearFit, inferential.write_linear, inferential.read_linear),
    "multi_response": Kind(MultiResponseFit, responses.write_responses, responses.read_responses),
    "moments": Kind(Moments, moments.write_moments, moments.read_moments),
    "grouped": Kind(GroupedFit, many.write_grouped, many.read_grouped),
    "rolling": Kind(RollingFit, many.write_rolling, many.read_rolling),
    "glm": Kind(GeneralisedFit, inferential.write_glm, inferential.read_glm),
    "penalised_path": Kind(PenalisedPath, penalised.write_path, penalised.read_path),
    "penalised_fit": Kind(PenalisedFit, penalised.write_fit, penalised.read_fit),
    "subsets": Kind(Subsets, subsets.write_subsets, subsets.read_subsets),
    "tree": Kind(TreeFit, trees.write_tree, trees.read_tree),
    "model_tree": Kind(ModelTreeFit, trees.write_model_tree, trees.read_model_tree),
    "model_tree_classifier": Kind(
        ModelTreeClassifier, trees.write_model_tree, trees.read_classifier
    ),
}
