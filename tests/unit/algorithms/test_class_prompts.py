import pytest

from sfda.algorithms.class_prompts import build_prompts


@pytest.mark.parametrize("classes", [["0", "1"], ["LABEL_0", "LABEL_1"], ["class 1", "Class-2"], ["n01440764", "n015"]])
def test_names_that_only_number_the_classes_have_no_prompts(classes):
    assert build_prompts(classes, "", {}) == []


def test_names_are_normalised_and_never_treated_as_templates():
    assert build_prompts(["Apple___Black_rot", "{domain} 30"], "", {}) == [
        ["apple black rot", "a photo of a apple black rot."],
        ["{domain} 30", "a photo of a {domain} 30."],
    ]


def test_descriptions_replace_names_and_the_domain_joins_every_prompt():
    assert build_prompts(["0", "1"], "an X-ray", {"0": "healthy lung", "1": "pneumonia"}) == [
        ["healthy lung, an x-ray", "an x-ray of a healthy lung."],
        ["pneumonia, an x-ray", "an x-ray of a pneumonia."],
    ]
