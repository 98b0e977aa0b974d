"""Adaptation, selection, scoring and reports, shared by `sfda adapt` and the cells of a sweep."""
