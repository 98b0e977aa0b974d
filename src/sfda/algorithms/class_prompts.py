"""Text prompts that describe a model's classes to a vision-language guide."""

import re
from collections.abc import Mapping, Sequence

TEMPLATES = ("{name}", "a photo of a {name}.")
DOMAIN_TEMPLATES = ("{name}, {domain}", "{domain} of a {name}.")


def build_prompts(classes: Sequence[str], domain: str, descriptions: Mapping[str, str]) -> list[list[str]]:
    """Return the prompts of each class, or an empty list if the names only number the classes.

    An entry of `descriptions` replaces the name of its class. `domain` describes all the images.
    """
    names = [" ".join(descriptions.get(name, name).replace("_", " ").split()) for name in classes]
    if all(re.fullmatch(r"(label|class|category|[cn])?[\W\d]*", name, re.IGNORECASE) for name in names):
        return []
    templates = DOMAIN_TEMPLATES if domain else TEMPLATES
    # SigLIP 2 was trained on lower-case text.
    return [[template.format(name=name, domain=domain).lower() for template in templates] for name in names]
