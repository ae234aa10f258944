"""Regression trees and model trees."""
