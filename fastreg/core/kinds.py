"""Every kind of result that can be saved. A file can choose nothing but a line of this table."""

from collections.abc import Callable
from typing import Any, NamedTuple

from fastreg.core.fields import Field, Json
from fastreg.generalised.result import GeneralisedFit
from fastreg.linear import many_schema as many
from fastreg.linear import schema as inferential
from fastreg.linear import schema as moments
from fastreg.linear import schema as responses
from fastreg.linear.grouped import GroupedFit
from fastreg.linear.mergeable import Moments
from fastreg.linear.multi_response import MultiResponseFit
from fastreg.linear.result import LinearFit
from fastreg.linear.rolling import RollingFit
from fastreg.penalised import schema as penalised
from fastreg.penalised.result import PenalisedFit, PenalisedPath
from fastreg.selection import schema as subsets
from fastreg.selection.subsets import Subsets
from fastreg.trees import schema as trees
from fastreg.trees.classes import ModelTreeClassifier
from fastreg.trees.regression import TreeFit
from fastreg.trees.result import ModelTreeFit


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
