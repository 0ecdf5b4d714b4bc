"""The `chat_template` of a mergekit recipe: a Jinja text, a format's name, or `auto`."""

from collections import Counter
from collections.abc import Iterable, Mapping

from lazyckpt.model import Model
from lazyckpt.model.text import NAMED_TEMPLATES, PROCESSOR_TEMPLATE, TOKENIZER_CONFIG, TextInterface
from lazyckpt.steps.adoption import Adoption, write_template
from lazyckpt.steps.merge.recipes.entries import RecipeEntry
from lazyckpt.storage.jsonfile import json_source, read_object

_AUTO = "auto"
_SHORTEST = 20
_CHATML = (
    "{% for turn in messages %}<|im_start|>{{ turn.role }}\n{{ turn.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def parse_template(entry: RecipeEntry) -> str | None:
    """Checks a recipe's `chat_template`. Returns its Jinja text, `auto`, or None if there is none."""
    if not entry.value:
        return None
    text = entry.text()
    if text == "chatml":
        return _CHATML
    if text != _AUTO and (len(text) < _SHORTEST or "{" not in text):
        raise entry.refusal(
            f"lazyckpt has no template {text!r:.100}. Write auto, chatml, or the template's Jinja text."
        )
    return text


def chosen_template(stated: str | None, models: Iterable[Model]) -> str | None:
    """The text of a recipe's chat template. For `auto`, that of most models, and among equals the first."""
    if stated != _AUTO:
        return stated
    found = (TextInterface(model.files).templates.get("default") for model in models)
    counts = Counter(text.strip() for text in found if isinstance(text, str) and text.strip())
    return max(counts, key=counts.__getitem__, default=None)


def with_templates(model: Model, templates: Mapping[str, object]) -> Model:
    """The model with these chat templates, by name, and with no other in any of the files that may hold one."""
    outdated = [path for path in model.files if path == PROCESSOR_TEMPLATE or path.startswith(NAMED_TEMPLATES)]
    files = {path: file for path, file in model.files.items() if path not in outdated}
    for path in files.keys() & {TOKENIZER_CONFIG, "processor_config.json"}:
        settings = read_object(files[path])
        if settings.pop("chat_template", None) is not None:
            files[path] = json_source(settings, path)
    reasons = dict.fromkeys(outdated, "the recipe chose the chat template")
    adoption = Adoption(model, files, model.root.config, "the recipe", reasons)
    write_template(adoption, [{"name": name, "template": text} for name, text in templates.items()], "")
    return adoption.model
