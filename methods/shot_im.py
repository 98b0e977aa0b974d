"""SHOT-IM: SHOT's information maximisation alone."""

from sfda.methods import shot
from sfda.methods.base import Method
from sfda.runtime.settings import merge_recipes

NO_PSEUDO_LABELS = {tag: {"label_weight": 0} for tag in ("all", "digits")}

RECIPES = {name: merge_recipes(recipe, NO_PSEUDO_LABELS) for name, recipe in shot.METHOD.recipes.items()}

METHOD = Method(shot.Shot, RECIPES, shot.adapt, work=shot.estimate_work)
