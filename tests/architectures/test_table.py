"""The records, and where a config keeps its language model."""

import pytest

from lazyckpt.architectures import KNOWN, architecture_of
from lazyckpt.architectures.configs import language_setting, setting, with_language_settings
from lazyckpt.architectures.sizes import read_sizes

NESTINGS = [("text_config",), ("llm_config",), ("language_config",), ("thinker_config", "text_config"), ("config",)]


def nested(path, section):
    for key in reversed(path):
        section = {key: section}
    return section


@pytest.mark.parametrize("path", NESTINGS)
def test_every_reader_and_writer_finds_the_same_language_model(path):
    config = nested(path, {"vocab_size": 96}) | {"vision_config": {"vocab_size": 7}}
    assert setting(config, "vocab_size") == language_setting(config, "vocab_size") == 96
    assert read_sizes(config)["vocab_size"] == 96
    resized = with_language_settings(config, {"vocab_size": 100})
    assert resized == nested(path, {"vocab_size": 100}) | {"vision_config": {"vocab_size": 7}}


def test_the_whole_model_and_its_language_model_each_have_their_own_type():
    config = {"model_type": "llava", "text_config": {"model_type": "llama"}}
    assert (setting(config, "model_type"), language_setting(config, "model_type")) == ("llava", "llama")


def test_config_defaults_are_those_of_transformers():
    from transformers import AutoConfig

    for model_type, record in KNOWN.items():
        sizes = {key: value for key, value in record.config_defaults.items() if key != "rope_theta"}
        if sizes:
            theirs = AutoConfig.for_model(model_type)
            assert {key: getattr(theirs, key) for key in sizes} == sizes, model_type


def test_an_unknown_model_type_is_a_plain_decoder():
    record = architecture_of("not_yet_invented", {})
    assert (record.model_type, record.tied_heads, record.experts) == ("not_yet_invented", ("lm_head",), None)
