"""Regression trees and model trees."""

from fastreg.models.trees.classes import ModelTreeClassifier
from fastreg.models.trees.entry import model_tree, tree
from fastreg.models.trees.model import ModelTreeFit
from fastreg.models.trees.regression import TreeFit

__all__ = ["ModelTreeClassifier", "ModelTreeFit", "TreeFit", "model_tree", "tree"]
