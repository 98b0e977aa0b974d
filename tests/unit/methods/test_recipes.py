import pytest

from sfda.methods import BUILT_IN, find_method


@pytest.mark.parametrize("method", [name for name in BUILT_IN if name != "source"])
def test_both_recipes_resolve_for_every_tag(method):
    method_spec = find_method(method)
    assert set(method_spec.recipes) == {"fast", "paper"}
    for name, recipe in method_spec.recipes.items():
        for tag, overrides in {"all": {}, **recipe}.items():  # a recipe may be empty
            fields = method_spec.resolve_settings(name, [tag], {}).flatten_fields()
            assert {setting: fields[setting][0] for setting in overrides} == overrides
            assert all(help_line for _, help_line in fields.values())
